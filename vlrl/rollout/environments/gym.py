"""`type: gymnasium`: any Gymnasium environment that has discrete actions and renders images."""

import os
import re
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from vlrl.errors import UserError
from vlrl.grading.marks import answer_part
from vlrl.rollout.environments.hosted import AdaptedStep

for name, value in {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy", "PYGAME_HIDE_SUPPORT_PROMPT": "1"}.items():
    os.environ.setdefault(name, value)  # A worker has no screen.

# Most of Gymnasium's games draw with pygame, whose state is global, and closing one of them shuts it down for all.
_DRAWING = threading.Lock()


class GymnasiumEnvironment:
    """The model sees each frame, and answers with the name of an action."""

    def __init__(self, id: str, actions: Sequence[str], args: Mapping[str, Any] | None = None) -> None:
        import gymnasium

        self._actions = [str(action) for action in actions]
        with _DRAWING:
            self._game: Any = gymnasium.make(id, render_mode="rgb_array", **(args or {}))
        self._total_reward = 0.0

    @classmethod
    def check(cls, id: str, actions: Sequence[str], args: Mapping[str, Any] | None = None) -> None:
        """Make one game and draw a frame, so that a mistake shows before any model loads."""
        import gymnasium

        if not isinstance(actions, list) or len({str(action).casefold() for action in actions}) != len(actions):
            raise UserError("actions: give a list with a different name for each action, in the game's order")
        try:
            environment = cls(id, actions, args)
            space = environment._game.action_space
            if not isinstance(space, gymnasium.spaces.Discrete):
                raise UserError(f"{id} has the actions {space}, and vlrl needs discrete ones")
            if space.n != len(actions):
                raise UserError(f"actions: {id} has {space.n} actions, and {len(actions)} are named")
            environment.reset({}, 0)
        except (gymnasium.error.Error, TypeError) as error:
            raise UserError(f"Gymnasium cannot make or draw {id}: {error}") from error
        environment.close()

    def reset(self, row: Mapping[str, Any], seed: int) -> list[str | Image.Image]:
        self._game.reset(seed=seed)
        return [self._frame(), self._instruction]

    def step(self, text: str) -> AdaptedStep:
        index = self._chosen(text)
        if index is None:
            return AdaptedStep(f"That names no single action. {self._instruction}")
        _, reward, is_terminated, is_truncated, info = self._game.step(int(self._game.action_space.start) + index)
        self._total_reward += float(reward)
        has_ended = bool(is_terminated or is_truncated)
        return AdaptedStep(
            observation=self._frame(),
            reward=reward,
            done=bool(is_terminated),
            success=self._success(info) if has_ended else None,
            is_truncated=bool(is_truncated),
        )

    def close(self) -> None:
        with _DRAWING:
            self._game.close()

    @property
    def _instruction(self) -> str:
        return f"Answer with one action: {', '.join(self._actions)}."

    def _frame(self) -> Image.Image:
        with _DRAWING:
            frame = self._game.render()
        if not isinstance(frame, np.ndarray):
            raise UserError("the game renders no image under render_mode: rgb_array")
        return Image.fromarray(frame)

    def _chosen(self, text: str) -> int | None:
        """The one action that the answer names. Longer names go first, so that `up left` is not also `up`."""
        names = [action.casefold() for action in self._actions]
        longest_first = sorted(names, key=len, reverse=True)
        any_name = "|".join(map(re.escape, longest_first))
        pattern = rf"(?<![a-z0-9])(?:{any_name})(?![a-z0-9])"
        named = set(re.findall(pattern, (answer_part(text) or "").casefold()))
        return names.index(named.pop()) if len(named) == 1 else None

    def _success(self, info: Mapping[str, Any]) -> bool | None:
        """The game's own word for it, or else whether the episode reached the reward at which it counts as solved."""
        for key in ("is_success", "success"):
            if key in info:
                return bool(info[key])
        threshold = self._game.spec.reward_threshold if self._game.spec else None
        return None if threshold is None else self._total_reward >= threshold
