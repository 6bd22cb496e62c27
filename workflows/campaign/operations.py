"""What a trial runs under its fault, and how each operation's result is checked."""

import shutil
from abc import ABC, abstractmethod

import dask_weights as dw
from workflows.campaign import corpus


class WrongResultError(Exception):
    pass


class Operation(ABC):
    def __init__(self, trial, bed, faults, versions):
        self.trial, self.bed, self.faults, self.versions = trial, bed, faults, versions
        self.stats = dw.DistributedStats()

    def prepare(self, stack):  # noqa: B027
        """Before the fault can come. `stack` closes when the trial ends."""

    @abstractmethod
    def run(self):
        """Returns if it finished, and otherwise raises."""

    @abstractmethod
    def workers(self):
        """For another thread: None until it has begun, and then the workers that it uses."""

    @abstractmethod
    def check(self, finished):
        """After the fault has ended, raise if what it left is wrong."""


class Load(Operation):
    def prepare(self, stack):
        trial, self.model = self.trial, None
        source, options = self._first_source()
        loading = dw.WeightLoadingConfig(source, dtype=trial.dtype, device="cpu", **options)
        tp, pp, dp = trial.layout
        distributed = dw.DistributedConfig(tp=tp, pp=pp, dp=dp, share=trial.share)
        self.loader = stack.enter_context(
            dw.DistributedWeightLoader(loading, distributed, self.bed.cluster.client)
        )
        self._earlier = None

    def run(self):
        self.model = self.loader.load()

    def workers(self):
        seen = self.loader.snapshot
        return None if seen.get("load") in (None, self._earlier) else [rank["node"] for rank in seen["ranks"]]

    def check(self, finished):
        """The model holds the new version; after a failed reload, the old one once it is repaired."""
        self.stats = self.loader.get_stats()
        if self.model is None:
            return
        if not finished and self.model.health().state == "unusable":
            try:
                self.model.run(len)
            except dw.ModelStateError:
                pass
            else:
                raise WrongResultError("An unusable model ran a function.")
        allowed = self.faults.versions if finished else [1]
        if self.trial.fault.name == "interruption" and not finished:
            allowed = [0, 1]  # it may have come when the reload was all but done
        if not self.trial.fault.recoverable:
            self.bed.staff(max(self.faults.workers, self.trial.ranks))
        self.model.repair()  # the fault may have come after the end
        if self.model.run(corpus.fingerprint) not in [
            corpus.expected(self.versions[version], *self.trial.layout, self.trial.dtype)
            for version in allowed
        ]:
            raise WrongResultError(f"The ranks do not hold version {allowed}.")

    def _first_source(self):
        return self.faults.source, self.faults.options


class Reload(Load):
    """Of a model that holds the other version."""

    def prepare(self, stack):
        super().prepare(stack)
        self.model = self.loader.load()
        self._earlier = self.loader.snapshot["load"]

    def run(self):
        self.model.reload(self.faults.source, **self.faults.options)

    def _first_source(self):
        return self.bed.root / "1" / self.trial.format, {}


class _Batch(Operation):
    """Its tasks run on any worker, or in this process."""

    _begun = False

    def workers(self):
        if not self._begun or self.trial.in_process:
            return [] if self._begun else None
        return [worker for worker, keys in self.bed.cluster.client.processing().items() if keys] or None

    def _options(self):
        def progress(done, total):
            self._begun = True

        client = None if self.trial.in_process else self.bed.cluster.client
        return self.faults.options | {"client": client, "progress": progress}


class Convert(_Batch):
    """From S3 it writes to S3, so that its writes meet the fault too."""

    def prepare(self, stack):
        # An outage would take the destination with it, and no mirror stands in for that.
        self._to_s3 = self.trial.source == "s3" and self.trial.fault.name != "source_outage"
        self._path = f"written/{self.trial.number}"
        self._folder = self.bed.root / self._path
        self._destination = self.bed.locate("s3" if self._to_s3 else "local", self._path)[0]
        stack.callback(shutil.rmtree, self._folder, ignore_errors=True)

    def run(self):
        dw.convert(self.faults.source, self._destination, dtype=self.trial.dtype, **self._options())

    def check(self, finished):
        """The store is right. After a failure it is right, or it does not load and can be resumed."""
        self.bed.cluster.await_clean()  # a thawed worker may still be writing
        if not finished and not self._opens():
            if self.trial.fault.name == "replaced_checkpoint" or self.trial.format == "zarr":
                return  # nothing shows that the source is still the same, so resuming is refused
            self.bed.staff(self.faults.workers)
            self.run()
        if self._to_s3:
            self.bed.s3.filesystem.get(self._destination, str(self._folder), recursive=True)
        allowed = [corpus.expected(self.versions[v], 1, 1, 1, self.trial.dtype) for v in self.faults.versions]
        if [corpus.fingerprint(corpus.read_with_zarr(self._folder))] not in allowed:
            raise WrongResultError(f"zarr-python does not read version {self.faults.versions} in the store.")
        # zarr-python never looks at the manifest.
        if [corpus.fingerprint(dw.load_rank(self._folder, device="cpu"))] not in allowed:
            raise WrongResultError(f"The store does not load as version {self.faults.versions}.")

    def _opens(self):
        try:
            dw.plan(self._destination, storage_options=self.bed.s3.options if self._to_s3 else {})
        except dw.WeightsError:
            return False
        return True


class Verify(_Batch):
    def prepare(self, stack):
        self._result, self._damaged = None, {corpus.DAMAGED_TENSOR} if self.trial.damaged else set()

    def run(self):
        self._result = dw.verify(self.faults.source, **self._options())
        # To blame what is sound is how it reports a fault that it could not overcome.
        if blamed := [problem for problem in self._result.problems if problem.tensor not in self._damaged]:
            raise dw.IntegrityError(f"It reports {blamed[0]}")

    def check(self, finished):
        if finished and set(self._result.damaged_tensors) != self._damaged:
            raise WrongResultError(f"It missed the flipped bit in {corpus.DAMAGED_TENSOR}.")


OPERATIONS = {"load": Load, "reload": Reload, "convert": Convert, "verify": Verify}
