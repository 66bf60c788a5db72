"""Keeping report.html up to date while a run goes on, and printing its diagnosis."""

import logging
import os
import pickle
import socket
import threading
from dataclasses import dataclass
from pathlib import Path

from vlrl.report import REPORT_FILE, write_files
from vlrl.report.diagnosis import diagnose
from vlrl.report.diagnosis.labels import REVIEW_FILE
from vlrl.report.reading import Run
from vlrl.system.atomic import remove_leftovers
from vlrl.workers.child import Child, Launch

log = logging.getLogger("vlrl")
_NICENESS = 10  # The page may wait for a free core, but training should not.


@dataclass(frozen=True)
class Diagnosis:
    """What the terminal shows of a report."""

    headings: tuple[str, ...] = ()
    """What was found, without the figures that move at every evaluation."""
    text: str = ""
    has_rewards: bool = False
    failure: str | None = None
    """Why the report could not be written."""


class LiveReport:
    """A long run's page takes seconds of Python, so a child process writes it, and training never waits."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._waiting_step: int | None = None
        self._is_finished = False
        self._child: Child | None = None
        self._thread: threading.Thread | None = None
        self._printed_headings: tuple[str, ...] | None = None

    def refresh(self, step: int) -> None:
        """Returns at once. Requests that come while a page is being written are served by one more page."""
        with self._lock:
            self._waiting_step = step
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve_requests, name="vlrl-report", daemon=True)
                self._thread.start()

    def finish(self, has_failed: bool) -> None:
        """Write the last page, in this process, and print its diagnosis."""
        with self._lock:
            self._is_finished = True
            thread = self._thread
            if self._child:
                self._child.kill()
        if thread:
            thread.join()
            for name in (REPORT_FILE, REVIEW_FILE):
                remove_leftovers(self._folder, f"{name}.")
        diagnosis = _write(self._folder, is_running=False)
        # Above the message of a failure, "nothing stands out" would mislead.
        if diagnosis.headings or not has_failed or diagnosis.failure:
            self._print(diagnosis, "Diagnosis")

    def _serve_requests(self) -> None:
        while True:
            with self._lock:
                step = self._waiting_step
                self._waiting_step = None
                if step is None or self._is_finished:
                    self._thread = None
                    return
            diagnosis = self._write_in_child()
            if not self._is_finished and (diagnosis.failure or diagnosis.headings != self._printed_headings):
                self._print(diagnosis, f"Diagnosis at step {step}")

    def _write_in_child(self) -> Diagnosis:
        try:
            with self._lock:
                if self._is_finished:
                    return Diagnosis()
                child = Child(__name__, Launch())
                self._child = child
        except OSError as error:
            return Diagnosis(failure=str(error))
        try:
            child.socket.sendall(pickle.dumps(self._folder.absolute()))
            with child.socket.makefile("rb") as replies:
                diagnosis: Diagnosis = pickle.load(replies)
        except (OSError, EOFError, pickle.UnpicklingError):
            return Diagnosis(failure=f"its process ended with {child.kill()}")
        child.kill()
        return diagnosis

    def _print(self, diagnosis: Diagnosis, heading: str) -> None:
        if diagnosis.failure:
            log.warning("could not write the report (`vlrl report` tries again): %s", diagnosis.failure)
            return
        self._printed_headings = diagnosis.headings
        if diagnosis.headings:
            log.warning("%s, with samples in %s:\n%s", heading, self._folder / REPORT_FILE, diagnosis.text)
        elif diagnosis.has_rewards:
            log.info("%s: nothing stands out.", heading)


def _write(folder: Path, is_running: bool) -> Diagnosis:
    try:
        run = Run(folder, is_running)
        findings = diagnose(run)
        write_files(run, findings)
    except Exception as error:  # Whatever is wrong with the report, the run goes on.
        return Diagnosis(failure=f"{type(error).__name__}: {error}")
    return Diagnosis(
        headings=tuple(f"{finding.subject}: {finding.title}" for finding in findings),
        text="\n".join(finding.as_text() for finding in findings),
        has_rewards=bool(run.domains),
    )


def serve(descriptor: int) -> None:
    """The child's work: it is sent a run's folder, and answers with the diagnosis."""
    os.nice(_NICENESS)
    with socket.socket(fileno=descriptor) as parent, parent.makefile("rb") as requests:
        folder = pickle.load(requests)
        parent.sendall(pickle.dumps(_write(folder, is_running=True)))
