"""Running one trial, and judging how it ended. It uses signals, so it belongs in the main thread."""

import signal
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import dask

import dask_weights as dw
from workflows.campaign import corpus
from workflows.campaign.faults import Faults

WATCHDOG_SECONDS = 150
LINK_RATE = 15e6  # bytes a second until the fault comes, so that it finds the load under way
SMALL_STEPS = {"task-bytes": "512KiB", "block-bytes": "1MiB", "staging-bytes": "6MiB", "remote-readers": 3}

FINISHED, REFUSED, INTERRUPTED = GOOD = ("right bytes", "clear error", "interrupted")
WRONG, HUNG, GAVE_UP, UNCLEAR, LEAKED = BAD = ("wrong bytes", "hang", "gave up", "other error", "left-overs")


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""
    seconds: float = 0.0
    late: bool = False  # the load was over before its fault came
    retries: int = 0
    moves: int = 0


class Hang(BaseException):
    pass


class WrongBytesError(Exception):
    pass


@contextmanager
def raising(number, error):
    """Meanwhile that signal raises `error`; afterwards it does nothing."""

    def handler(*_):
        raise error

    signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, signal.SIG_IGN)


def run_trial(trial, bed, versions):
    began, attempt = time.monotonic(), _Attempt(trial, bed, versions)
    try:
        with raising(signal.SIGALRM, Hang):
            signal.alarm(WATCHDOG_SECONDS)
            verdict, detail = attempt.run()
            if leftovers := bed.cluster.await_clean():
                verdict, detail = LEAKED, str(leftovers)
    except (Hang, Exception) as error:
        verdict = {Hang: HUNG, WrongBytesError: WRONG}.get(type(error), UNCLEAR)
        detail = traceback.format_exc()
    if verdict in BAD:
        detail += "\n" + bed.cluster.log.read_text(errors="replace")[-3000:]
        bed.renew()
    retries, moves = sum(attempt.stats.retries_by_cause.values()), attempt.stats.moves
    return Outcome(verdict, detail, time.monotonic() - began, attempt.late, retries, moves)


class _Attempt:
    def __init__(self, trial, bed, versions):
        self.trial, self.bed, self.versions = trial, bed, versions
        self.model, self.stats, self.late = None, dw.DistributedStats(), False
        self._over = threading.Event()

    def run(self):
        trial, bed = self.trial, self.bed
        bed.calm()
        faults = self.faults = Faults(trial, bed)
        faults.interrupt = lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        strike = faults.prepare()
        bed.staff(faults.workers)
        with self._loader() as loader:
            if trial.reload:
                self.model = loader.load()
            verdict, detail = self._load(loader, strike)
            bed.calm()
            bed.thaw()
            if self.model is not None:
                self._check_model(verdict == FINISHED)
        return (GAVE_UP if trial.fault.recoverable and verdict != FINISHED else verdict), detail

    def _loader(self):
        trial, faults = self.trial, self.faults
        tuning = SMALL_STEPS | {"fast-paths": trial.fast_paths} | faults.tuning
        source, options = faults.source, faults.options
        if trial.reload:
            source, options = self.bed.root / "1" / trial.format, {}
        with dask.config.set({f"weights.{name}": value for name, value in tuning.items()}):
            loading = dw.WeightLoadingConfig(source, dtype=trial.dtype, device="cpu", **options)
        tp, pp, dp = trial.layout
        distributed = dw.DistributedConfig(tp=tp, pp=pp, dp=dp, share=trial.share)
        return dw.DistributedWeightLoader(loading, distributed, self.bed.cluster.client)

    def _load(self, loader, strike):
        if strike and self.faults.proxy:
            self.faults.proxy.configure(link_rate=LINK_RATE)
        with ThreadPoolExecutor(1) as thread:
            striking = thread.submit(self._strike, loader, strike, loader.snapshot.get("load"))
            try:
                with raising(signal.SIGUSR1, KeyboardInterrupt):
                    if self.trial.reload:
                        self.model.reload(self.faults.source, **self.faults.options)
                    else:
                        self.model = loader.load()
                return FINISHED, ""
            except KeyboardInterrupt:
                if self.trial.fault.name != "interruption":
                    raise
                return INTERRUPTED, ""
            except dw.WeightsError as error:
                if self.bed.s3 and self.bed.s3.secret in traceback.format_exc():
                    raise RuntimeError("The error shows a secret.") from None
                return REFUSED, f"{type(error).__name__}: {error}"
            finally:
                self._over.set()
                striking.result()
                self.stats = loader.get_stats()

    def _strike(self, loader, strike, earlier):
        """A local load is too quick to aim at, so its fault comes as soon as it has begun."""
        share = 0.7 * self.trial.moment if self.faults.proxy else 0
        while strike:
            over, seen = self._over.is_set(), loader.snapshot
            if seen.get("load", earlier) != earlier and (
                over or seen["placed_bytes"] >= share * seen["bytes_kept"]
            ):
                self.late = over or seen["state"] != "loading"
                strike([rank["node"] for rank in seen["ranks"]])
                break
            if over:
                break
            self._over.wait(0.02 if share else 0.005)
        if self.faults.proxy:
            self.faults.proxy.configure(link_rate=None)

    def _check_model(self, finished):
        """It holds the new version; after a failed reload, the old one once it is repaired."""
        if not finished and self.model.health().state == "unusable":
            try:
                self.model.run(len)
            except dw.ModelStateError:
                pass
            else:
                raise WrongBytesError("An unusable model ran a function.")
        allowed = self.faults.versions if finished else [1]
        if self.trial.fault.name == "interruption" and not finished:
            allowed = [0, 1]  # it may have come when the reload was all but done
        if not self.trial.fault.recoverable:
            self.bed.staff(max(self.faults.workers, self.trial.ranks))
        self.model.repair()  # the fault may have come after the end
        found = self.model.run(corpus.fingerprint)
        if not any(
            found == corpus.expected(self.versions[version], *self.trial.layout, self.trial.dtype)
            for version in allowed
        ):
            raise WrongBytesError(f"The ranks do not hold version {allowed}.")
