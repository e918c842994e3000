"""What a benchmark run has found so far."""

from dataclasses import dataclass, field, replace

from gpu.workload import Workload

# Rounding sends the two programs down different paths, so their weights differ in places.
ERROR_TOLERANCE = 0.15
LEAST_MASK_AGREEMENT = 0.98


@dataclass
class Run:
    device: str
    seconds: float
    """From reading the token ids to the last file, without starting the process and the device."""
    block_seconds: list[float]
    phases: dict[str, float]
    peak_device_bytes: int | None
    peak_memory_bytes: int | None = None
    spilled_bytes: int = 0
    scratch_bytes: int = 0


@dataclass
class LayerAgreement:
    module: str
    our_error: float
    baseline_error: float
    same_zeros: float
    """The share of the weights that are zero in both outputs or in neither."""

    @property
    def error_ratio(self) -> float:
        return self.our_error / self.baseline_error

    def holds(self, job: str) -> bool:
        same_mask = job != "wanda" or self.same_zeros >= LEAST_MASK_AGREEMENT
        return same_mask and abs(self.error_ratio - 1) <= ERROR_TOLERANCE


@dataclass
class Comparison:
    """Begins with shardpress's run. PyTorch's part comes later, if the job has one."""

    job: str
    workload: Workload
    needed_operations: dict[str, int] | None
    ours: Run
    baseline: Run | None = None
    layers: list[LayerAgreement] = field(default_factory=list)

    @property
    def differing_layers(self) -> list[str]:
        return [layer.module for layer in self.layers if not layer.holds(self.job)]

    @property
    def has_default_shapes(self) -> bool:
        return self.workload == replace(type(self.workload)(), blocks=self.workload.blocks)


@dataclass
class Operation:
    phase: str
    operation: str
    calls: int
    seconds: float


@dataclass
class Profile:
    job: str
    workload: Workload
    seconds: float
    operations: list[Operation]


@dataclass
class Results:
    pytorch: str
    on_gpu: bool
    gemm_flops: float | None = None
    comparisons: dict[str, Comparison] = field(default_factory=dict)
    profiles: list[Profile] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    unfinished: list[str] = field(default_factory=list)
