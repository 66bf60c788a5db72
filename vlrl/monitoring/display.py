"""What a training run prints as it goes: a bar in a terminal, and otherwise one plain line for each step."""

import logging
import time
from collections.abc import Iterable, Mapping

from tqdm.auto import tqdm

from vlrl.system.progress import is_watched, progress

log = logging.getLogger("vlrl")


class StepDisplay:
    def __init__(self, domains: Iterable[str], finished_steps: int, total_steps: int) -> None:
        self._domains = list(domains)
        self._first_step = finished_steps
        self._total_steps = total_steps
        self._started = time.monotonic()
        self._bar = progress("train", total_steps, "step", done=finished_steps) if is_watched() else None

    def show(self, metrics: Mapping[str, float]) -> None:
        headlines = self._headlines(metrics)
        if self._bar is not None:
            self._bar.set_postfix(headlines, refresh=False)
            self._bar.update()
            return
        step = int(metrics["step"])
        # The time left goes by the clock, so it includes evaluations and checkpoints.
        seconds_per_step = (time.monotonic() - self._started) / (step - self._first_step)
        fields = [f"{name} {value}" for name, value in headlines.items()]
        fields.append(f"length {metrics['length/mean']:.1f}")
        if "kl" in metrics:
            fields.append(f"KL {metrics['kl']:.3g}")
        fields.append(f"gradient norm {metrics['grad_norm']:.3g}")
        fields.append(f"{metrics['time/step']:.1f} s")
        fields.append(f"{tqdm.format_interval(seconds_per_step * (self._total_steps - step))} left")
        log.info("step %d of %d: %s", step, self._total_steps, ", ".join(fields))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _headlines(self, metrics: Mapping[str, float]) -> dict[str, str]:
        """Each domain's reward, or the loss where there are no rewards."""
        rewarded = [name for name in self._domains if f"reward/{name}" in metrics]
        if not rewarded:
            return {"loss": f"{metrics['loss']:.3f}"}
        return {name: format(metrics[f"reward/{name}"], ".2f") for name in rewarded}
