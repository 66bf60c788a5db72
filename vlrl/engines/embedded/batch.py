"""The sequences that are being decoded, and their rows in the KV cache."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlrl.engines.embedded.cache import KVCache
from vlrl.engines.embedded.decoding import Decoder, Resumed
from vlrl.engines.embedded.paused import Paused, PausedCache, PausedKey
from vlrl.engines.embedded.sampling import Stages, row_settings
from vlrl.engines.embedded.token_step import Sequences
from vlrl.types import Completion, Group, Request, Sampling

PREFILL_TOKENS = 8192


@dataclass(eq=False)
class _PromptRow:
    """A prompt in the KV cache. The episodes of a group share it, also in their later turns."""

    row: int
    tokens: int
    weights_version: int
    key: PausedKey | None
    """It is None if no episode will go on from this prompt."""
    next_position: int = 0
    last_hidden: Tensor | None = None
    """Only a first turn needs it."""


@dataclass(eq=False)
class Job:
    """A request on its way to a group."""

    request: Request
    sampling: Sampling
    prompt: _PromptRow = field(init=False)
    """It is set when the job is admitted."""
    started: int = 0
    """How many of its completions have started. They do so as rows become free."""
    finished: dict[int, Completion] = field(default_factory=dict)

    @property
    def history_tokens(self) -> int:
        return len(self.request.history.token_ids) if self.request.history else 0

    @property
    def completion_tokens(self) -> int:
        """The most that one of its completion rows will hold."""
        return self.history_tokens + self.sampling.max_completion_tokens

    @property
    def prompt_tokens(self) -> int:
        return len(self.request.prompt.token_ids)

    @property
    def unstarted(self) -> int:
        return self.sampling.completions_per_prompt - self.started


@dataclass(eq=False)
class _Sequence:
    """One completion while it is being decoded."""

    job: Job
    index: int
    uniforms: NDArray[Any]
    """A random number for each token that it may get."""
    first_position: int
    history_tokens: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @property
    def cached_tokens(self) -> int:
        """Its completion row holds all but the last token, which the next step feeds in."""
        return self.history_tokens + len(self.tokens) - 1

    @property
    def step_inputs(self) -> Sequences:
        """Its own value for each field of the next token step."""
        return Sequences(
            last_tokens=self.tokens[-1],
            positions=self.first_position + len(self.tokens) - 1,
            cached_tokens=self.cached_tokens,
            prompt_rows=self.job.prompt.row,
        )


class Batch:
    """`prompts[i]` has prompt row i and `sequences[i]` has completion row i, so that the rows in use have no gaps."""

    def __init__(self, decoder: Decoder, cache: KVCache, stop_ids: frozenset[int], paused: PausedCache) -> None:
        self._decoder = decoder
        self.cache = cache
        self._stop_ids = stop_ids
        self._paused = paused
        self.prompts: list[_PromptRow] = []
        self.jobs: list[Job] = []
        self.sequences: list[_Sequence] = []

    @property
    def free_rows(self) -> int:
        return self.cache.shape.sequences - len(self.sequences)

    @property
    def unstarted(self) -> int:
        return sum(job.unstarted for job in self.jobs)

    def resident_prompt(self, job: Job, weights_version: int) -> _PromptRow | None:
        """Find the row that holds the job's prompt already, for another episode of its group."""
        if job.request.history is None or job.request.cache_key is None:
            return None
        key = PausedKey(job.request.cache_key, weights_version)
        return next((prompt for prompt in self.prompts if prompt.key == key), None)

    def admit(self, job: Job, weights_version: int) -> bool:
        """Give the job a prompt row. Returns whether that row has yet to be prefilled."""
        self.jobs.append(job)
        resident = self.resident_prompt(job, weights_version)
        if resident:
            job.prompt = resident
            return False

        key = None if job.request.cache_key is None else PausedKey(job.request.cache_key, weights_version)
        job.prompt = _PromptRow(len(self.prompts), job.prompt_tokens, weights_version, key)
        self.prompts.append(job.prompt)
        if key is None or job.request.history is None:
            return True
        paused = self._paused.get(key)
        if paused is None:
            return True
        self.cache.prompts.write(job.prompt.row, paused.row)
        job.prompt.next_position = paused.next_position
        return False

    def prefill(self, jobs: list[Job]) -> None:
        prompts = [job.request.prompt for job in jobs]
        rows = [job.prompt.row for job in jobs]
        for job, end in zip(jobs, self._decoder.prefill(self.cache, prompts, rows), strict=True):
            job.prompt.last_hidden = end.last_hidden
            job.prompt.next_position = end.next_position

    def start(self) -> list[Group]:
        """Give the free rows to completions of admitted jobs, and sample their first tokens."""
        first_row = len(self.sequences)
        resumed: list[Resumed] = []
        for job in self.jobs:
            if sum(episode.new_tokens for episode in resumed) >= PREFILL_TOKENS:
                break
            for _ in range(min(job.unstarted, self.free_rows)):
                row = self._add_sequence(job)
                if job.request.history:
                    resumed.append(self._restore(job, job.request.history, row))

        started = self.sequences[first_row:]
        last_states: list[Any] = [sequence.job.prompt.last_hidden for sequence in started]
        for episode, end in zip(resumed, self._decoder.resume(self.cache, resumed), strict=True):
            last_states[episode.row - first_row] = end.last_hidden
            self.sequences[episode.row].first_position = end.next_position
        hidden = torch.stack(last_states)
        settings = torch.as_tensor(_settings(started), device=hidden.device)
        return self._extend(first_row, self._decoder.pick(hidden, settings, self._stages()))

    def advance(self) -> list[Group]:
        """Give every sequence one more token. Returns the groups that this completes."""
        sequences = Sequences(*np.array([sequence.step_inputs for sequence in self.sequences]).T)
        prompt_lengths = np.array([prompt.tokens for prompt in self.prompts])
        picked = self._decoder.advance(self.cache, sequences, prompt_lengths, _settings(self.sequences), self._stages())
        return self._extend(0, picked)

    def _add_sequence(self, job: Job) -> int:
        """Start the job's next completion, and return its row."""
        random = np.random.default_rng([job.request.seed, job.started])
        uniforms = random.random(job.sampling.max_completion_tokens, np.float32)
        row = len(self.sequences)
        self.sequences.append(_Sequence(job, job.started, uniforms, job.prompt.next_position, job.history_tokens))
        job.started += 1
        self.cache.fork(job.prompt.row, row)
        return row

    def _restore(self, job: Job, history: Completion, row: int) -> Resumed:
        """Put back into the row whatever is left of the episode's earlier turns."""
        prompt = job.prompt
        resumed = Resumed(
            history=history,
            row=row,
            cached_tokens=0,
            cached_images=0,
            prompt_row=prompt.row,
            prompt_tokens=prompt.tokens,
            first_position=prompt.next_position,
        )
        if prompt.key is None:
            return resumed
        paused = self._paused.take(prompt.key._replace(member=job.request.member))
        if paused is None:
            return resumed
        self.cache.completions.write(row, paused.row)
        return resumed._replace(cached_tokens=paused.row.tokens, cached_images=paused.image_count)

    def _pause(self, row: int, prompt_key: PausedKey) -> None:
        """Keep what the episode needs to go on, if its turn proves to hold a call."""
        sequence = self.sequences[row]
        request = sequence.job.request
        member = sequence.index
        image_count = 0
        if request.history:
            member = request.member
            image_count = len(request.history.media)
        content = self.cache.completions.read(row, sequence.cached_tokens)
        self._paused.put(prompt_key._replace(member=member), Paused(content, image_count=image_count))
        if not self._paused.get(prompt_key):
            prompt = sequence.job.prompt
            content = self.cache.prompts.read(prompt.row, prompt.tokens)
            self._paused.put(prompt_key, Paused(content, prompt.next_position))

    def _stages(self) -> Stages:
        return Stages.of(job.sampling for job in self.jobs)

    def _extend(self, first_row: int, picked: Tensor) -> list[Group]:
        """Append the picked tokens to the sequences from `first_row` on. Returns the groups that this completes."""
        ended_rows = []
        tokens, logprobs = picked.tolist()
        for row, (token, logprob) in enumerate(zip(tokens, logprobs, strict=True), first_row):
            sequence = self.sequences[row]
            sequence.tokens.append(int(token))
            sequence.logprobs.append(logprob)
            if sequence.tokens[-1] in self._stop_ids or len(sequence.tokens) == len(sequence.uniforms):
                ended_rows.append(row)

        groups = []
        for row in reversed(ended_rows):  # From the last, since freeing a row moves a later one.
            job = self.sequences[row].job
            self._retire_sequence(row)
            if len(job.finished) == job.sampling.completions_per_prompt:
                groups.append(self._retire_job(job))
        return groups

    def _retire_sequence(self, row: int) -> None:
        """Record a finished completion. The last row in use moves into the one that it frees."""
        sequence = self.sequences[row]
        job = sequence.job
        stopped = sequence.tokens[-1] in self._stop_ids
        if stopped and job.prompt.key:
            self._pause(row, job.prompt.key)
        job.finished[sequence.index] = Completion(
            token_ids=np.array(sequence.tokens, np.int32),
            logprobs=np.array(sequence.logprobs, np.float32),
            finish_reason="stop" if stopped else "length",
            weights_version=job.prompt.weights_version,
        )
        last = self.sequences.pop()
        if last is not sequence:
            self.cache.completions.move(len(self.sequences), row, last.cached_tokens)
            self.sequences[row] = last

    def _retire_job(self, job: Job) -> Group:
        self.jobs.remove(job)
        if all(other.prompt is not job.prompt for other in self.jobs):
            self._free_prompt_row(job.prompt)
        completions = tuple(job.finished[index] for index in sorted(job.finished))
        return Group(slot=job.request.slot, prompt=job.request.prompt, completions=completions)

    def _free_prompt_row(self, prompt: _PromptRow) -> None:
        last = self.prompts.pop()
        if last is not prompt:
            self.cache.prompts.move(last.row, prompt.row, last.tokens)
            self.prompts[prompt.row] = last
            last.row = prompt.row


def _settings(sequences: list[_Sequence]) -> NDArray[Any]:
    """Return the settings for each sequence's next token, in the form that `sample` takes."""
    columns = [row_settings(sequence.job.sampling, sequence.uniforms[len(sequence.tokens)]) for sequence in sequences]
    return np.array(columns, np.float32).T
