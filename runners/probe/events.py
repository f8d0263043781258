"""Every event of a log, declared once for its writers and its readers.

docs/log-format.md is generated from the docstrings and comments here. Logs are stored, so a new
field needs a default, and a field that exists keeps its name and accepts every value that it has.
A `str` that is called packed holds a little-endian array in base64.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from .record import UNSET, Record

FORMAT = 1


class Event(Record):
    __slots__ = ("_line",)  # where the decoder keeps what it read; no field
    TYPE: ClassVar[str]
    time: float = 0.0  # Unix time on the writer's host. Left out, it is the time of writing.


## Every log


class ProcessEvent(Event):
    """The first line, which says who writes the log."""

    TYPE = "process"
    format: int = 0  # The log's format.
    role: str  # `rank`, `driver`, `supervisor`, `editor` or `import`.
    host: str = ""
    pid: int = 0
    parent: int | None = None  # The pid of its parent.
    python: str | None = None  # The version.
    torch: str | None = None  # The version.
    attempt: int | None = None  # Of a rank: which start of the job it belongs to, from 0.
    rank: int | None = None
    world_size: int | None = None
    # Marks ranks 1 and up of processes that train at the same time with no process group. Their
    # `world_size` is 1.
    worker: bool = False
    # In a run that may have [several supervisors](clusters.md): the key of the one that started it.
    node: str | None = None
    launch: int | None = None  # Of a supervisor: a number shared by the nodes started together.
    nodes: int | None = None  # Of a supervisor: how many nodes were started together.
    shipped: bool = False  # Of a supervisor: its logs go through a spool.
    within: str | None = None  # Of a supervisor: the key of the one around its `srun`.


class GapEvent(Event):
    """Events before this one could not be written, or were too long."""

    TYPE = "gap"
    events: int  # How many.


class HandoverEvent(Event):
    """The process goes on in another log, because it took a rank or began another trial."""

    TYPE = "handover"


class PlacementEvent(Event):
    """The trial that a sweep's undecided events most likely belong to. No run's log holds it."""

    TYPE = "place"
    label: str | None = None  # That trial. Without it, the process was about to begin a new one.
    series: str = ""
    key: str = ""  # Ranks with the same key claim the same trial.
    name: str = ""  # Of the first run.
    rank: int | None = None
    world_size: int = 1


class RunSettings(Record):
    """The options of `tracker run` that detectors go by."""

    hang_timeout: float | None = None
    on_hang: str | None = None
    silence: list[str] | None = None
    copies: list[str] | None = None
    shards: list[str] | None = None
    alerts: list[str] | None = None  # Thresholds, such as `eval/loss>2.5`.


class UpdateEvent(Event):
    """Changes the run's description. Dicts are merged key by key, and null removes a text."""

    TYPE = "update"
    name: str | None = None
    project: str | None = UNSET
    group: str | None = UNSET
    notes: str | None = UNSET
    tags: list[str] | None = None  # Replaces them all.
    add_tags: Sequence[str] = ()
    remove_tags: Sequence[str] = ()
    archived: bool | None = None
    command: list[str] | None = None
    config: dict[str, Any] | None = None
    unasked: Sequence[str] = ()  # The keys of `config` that came from arguments or a framework.
    summary: dict[str, Any] | None = None
    remove_config: Sequence[str] = ()  # Keys.
    remove_summary: Sequence[str] = ()  # Keys.
    provenance: dict[str, Any] | None = None  # The host, versions, commit and environment.
    settings: RunSettings | None = None


class RunEvent(UpdateEvent):
    """Starts or resumes a run. It has the fields of `update`."""

    TYPE = "run"


class WarningEvent(Event):
    """Part of the job is not being recorded."""

    TYPE = "warning"
    message: str  # Which part, and why.


## The supervisor


class LaunchedEvent(Event):
    """The command has been started."""

    TYPE = "launched"
    pid: int


class SignalEvent(Event):
    """A signal came from outside, Ctrl-C included."""

    TYPE = "signal"
    number: int


class ReapedEvent(Event):
    """A process of the job is gone."""

    TYPE = "reaped"
    pid: int
    code: int | None = None  # Its exit code, where that could be read; -n for signal n.


class FindingEvent(Event):
    """A hang has appeared or resolved. It rests on silence, which no other event records."""

    TYPE = "finding"
    id: str = ""
    finding: dict[str, Any]  # As `tracker findings --json` gives it.


class KillEvent(Event):
    """The supervisor ends the job."""

    TYPE = "kill"
    reason: str  # `hang`, `finding` or `doctor`.


class NodeHeartbeatEvent(Event):
    """A node is about to ship its logs. All that it wrote before this comes with it."""

    TYPE = "pulse"
    cut_off: bool = False  # The shipment before failed.


class VanishedEvent(Event):
    """Nothing comes from another node any more. Any later event of that node undoes this."""

    TYPE = "vanished"
    node: str
    after: float  # When it last wrote, by its own clock.


class EndedEvent(Event):
    """The job has ended."""

    TYPE = "ended"
    code: int  # Its exit code; -n for signal n.


## Parameters and steps


class MeshAxis(Record):
    """One dimension of a parameter's device mesh. Adapters declare replicas and shards so too."""

    name: str
    ranks: int  # A position in `groups`.
    placement: str  # `replicate`, `partial` or `shard:<dim>`.
    data_parallel: bool | None = None


class ParameterRow(Record):
    """One parameter of a rank."""

    model: str
    name: str
    shape: Sequence[int]  # Of the rank's shard.
    dtype: str
    module: str = ""  # The class of the module that owns it.
    trainable: bool = True
    optimizer: int | None = None  # The number of the optimizer that holds it.
    group: int | None = None  # Its parameter group in that optimizer.
    ddp: int | None = None  # The ranks of its DDP group, as a position in `groups`.
    mesh: Sequence[MeshAxis] = ()
    full_shape: Sequence[int] | None = None
    offset: Sequence[int] | None = None  # Of the shard within `full_shape`.
    aliases: Sequence[str] = ()  # Other names of this tensor.
    tied: Sequence[str] = ()  # Its own first name, then those that it once shared a tensor with.
    replaced: bool = False  # The script gave it a new tensor after the tie.
    flat: bool = False  # It is a flat slice, as FSDP1 and ZeRO 3 keep.
    local: bool = False  # DDP was told to ignore it, or it is an expert.
    unreadable: bool = False  # It is a tensor subclass that shows no inner tensors.
    master: bool = False  # An optimizer holds it in place of the model's parameter of this name.
    flattens: Sequence[str] = ()  # For one flat master of several parameters: their names.
    # Its sketches are of a tensor of this shape, with zeros outside the flat ranges that the rank
    # updates. A rank that updates none of it has no sketch of it.
    whole_shape: Sequence[int] | None = None
    partition: int | None = None  # The ranks whose ranges make the whole: a position in `groups`.
    master_dtype: str | None = None  # Its sketches are of master weights, which have this dtype.


class ParametersEvent(Event):
    """The rank's parameters. Written again whenever they change."""

    TYPE = "parameters"
    rows: list[ParameterRow]  # In the order of the per-parameter arrays. An index is a position.
    groups: Sequence[Sequence[int]] = ()  # The lists of ranks that rows refer to.
    device: str | None = None
    gpus: Sequence[str] = ()  # The UUIDs of the GPUs that hold them.


class FrozenChange(NamedTuple):
    """A frozen parameter that has changed, and the steps at which that can have happened."""

    position: int
    first_step: int
    last_step: int


class SamplerShard(NamedTuple):
    """The part of the data that a distributed sampler gives."""

    rank: int
    replicas: int


class SketchedBuffer(NamedTuple):
    """A floating-point buffer of a rank's model."""

    name: str
    shape: Sequence[int]
    dtype: str
    module: str  # The class of the module that owns it.


class BufferRow(Record):
    """One buffer of a rank, of those that replicas may have to share."""

    model: str
    name: str
    shape: Sequence[int]
    dtype: str
    module: str = ""  # The class of the module that owns it.
    beside: str | None = None  # The model's parameter that is nearest to it.
    feeds_output: bool = False  # The source of `forward` shows that its result depends on it.
    persistent: bool = True
    broadcast: bool = False  # DDP overwrites it with rank 0's before each forward pass.
    sampled: bool = False  # It is read at every step.


class StateDigests(NamedTuple):
    """One key of an optimizer's state."""

    key: str
    whole: bool  # It has its parameter's shape, or is one number.
    # Packed uint32, one for each parameter. 0 is none, 1 not finite; others are of a digest.
    digests: str


class StepEvent(Event):
    """A step has ended. [Comparing runs](compare.md) says which steps have sketches."""

    TYPE = "step"
    step: int  # Its number, from 1 in each attempt.
    job_step: int | None = None  # The job's own count.
    seconds: float | None = None  # Since the step before.
    # The unscaled loss of the backward passes whose gradients the first optimizer applied. Where
    # an adapter knows it for one of n ranks' terms of a sum, it is n times that term.
    loss: float | None = None
    backwards: int | None = None  # The number of those passes, unless 1.
    loss_of: str | None = None  # `pipeline` for a schedule's mean.
    losses: dict[int, float | None] | None = None  # By optimizer, if they applied different passes.
    cleared: bool = False  # The last pass's gradients were cleared before the update.
    grad_norm: float | None = None  # Unless `clipped`, of the rank's own gradients at the update.
    clipped: bool = False  # Gradient clipping took the norm, before it scaled anything.
    partial_norm: bool = False  # That norm covers the rank's shards only.
    lr: float | None = None  # The first group's learning rate.
    lrs: dict[int, list[float | None]] | None = None  # With several groups, each optimizer's rates.
    # Those that stepped, unless only optimizer 0. One that steps out of its usual rhythm is left
    # out, and the next step's checksums show its update.
    optimizers: list[int] | None = None
    overflow: bool | None = None  # With a gradient scaler: whether it skipped the step.
    scale: float | None = None  # The gradient scaler's scale.
    digest: str | None = None  # Of all the rank's weights after the step.
    digests: str | None = None  # Packed uint64: each parameter's digest.
    norms: str | None = None  # Packed float32: each parameter's norm.
    # Packed uint16: a mark of each gradient. 0 is none, 1 zero, 2 not finite, and any other value
    # part of its digest. Steps that a budget thins lack all three arrays.
    gradients: str | None = None
    # On a step that is thinned only for the run's length: the CRC-32 of its marks. Such a step has
    # `gradients` too, if any of them has become or ceased to be 0, 1 or 2 since the step before.
    gradients_digest: int | None = None
    # Packed uint16, by position: the norm of the rank's shard of each gradient that was applied,
    # unscaled and before clipping. 0 is not measured, 1 zero, 2 not finite, and any other value v
    # is 2^((v - 32768) / 512). Where a row has a `partition`, the shard is what the rank updates.
    # A rank that only replicates lower ranks leaves out this field and the next four.
    grad_norms: str | None = None
    after_clipping: bool = False  # They are after a clipping that could not be undone.
    # Packed likewise, at some steps: the norm of the change that the optimizers made to the same
    # shards, or to their master weights, and the norm of those weights before it.
    update_norms: str | None = None
    weight_norms: str | None = None
    # `update_norms` are estimates, within this share of the truth 999 times in 1,000.
    update_error: float | None = None
    edited: str | None = None  # One small parameter's digest, if the script changed it in between.
    changed: Sequence[FrozenChange] = ()  # Frozen parameters that this step found changed.
    own_gradient: int | None = None  # The mark of one small gradient, before any all-reduce.
    restored: bool = False  # `load_state_dict` was called since the step before.
    non_finite: Sequence[int] = ()  # Positions whose weights have just stopped being finite.
    carried: Sequence[int] = ()  # Positions whose gradients an earlier step had already used.
    batch: str | None = None  # A digest of the last batch from a DataLoader.
    batch_number: int | None = None  # Its number in the epoch.
    batch_size: int | None = None  # The rows in the batches that the step's passes followed.
    inputs: str | None = None  # A digest of what a DDP or FSDP model was called with.
    data_part: SamplerShard | None = None  # On the first 8 steps.
    # With several ranks and no GPU, in steps of 20 ms or more: milliseconds in data loading, the
    # forward pass and the script's own code, the backward pass, the optimizer and waiting for
    # other ranks; then those of CPU time and of waiting for a core. On a busy machine one more may
    # follow: the part of that last which fell outside the waits for other ranks.
    spent: list[int] | None = None
    # In its place on CUDA, for each step that the GPU has finished since: that step's number, and
    # the first five of those times, measured on the device.
    device_spent: Sequence[Sequence[int]] = ()
    # With no GPU, from step 2: microseconds in data loading, the forward pass, the backward pass,
    # the optimizer, waiting for other ranks, and all the rest.
    phases: list[int] | None = None
    # In its place on CUDA, as in `device_spent`: a step's number, and those six times.
    device_phases: Sequence[Sequence[int]] = ()
    sample_count: int | None = None  # The samples that it trained on, where that is certain.
    token_count: int | None = None  # The tokens in those, padding included.
    # With several ranks: their buffers, on the steps at which this list changes.
    buffer_rows: list[BufferRow] | None = None
    # Packed as in `StateDigests`, after the step: of the `sampled` buffers, and at times of all.
    buffer_digests: str | None = None
    prior_buffer_digests: str | None = None  # Of the `sampled` ones, before the forward pass.
    reduced_buffers: Sequence[int] = ()  # Positions of those that were all-reduced or broadcast.
    # With several ranks, before the update: a digest of a few parameters' optimizer state; and now
    # and then all of it, by optimizer.
    state_sample: int | None = None
    state_digests: dict[int, list[StateDigests]] | None = None
    joins: int | None = None  # How many `Join` blocks the rank has left.
    local_sgd: bool = False  # The local SGD of torch or Accelerate is in use.
    unsettled: str | None = None  # Why a framework's ranks need not agree at the end of a step.
    autocast: str | None = None  # On the first 8 steps: `bfloat16` or `float16`, if either is used.
    # Packed float32, 39 values a tensor: its position, L2 norm and sum, then 18 complex components,
    # which `runners/probe/sketches/definition.py` defines. Of the weights after the step.
    weight_sketches: str | None = None
    gradient_sketches: str | None = None  # Of the gradients that the optimizer gets, unscaled.
    # Of the weights before the step, for parameters that are new or that no optimizer holds.
    prior_sketches: str | None = None
    # Of the optimizer's state after the step, by key, where it has its parameter's shape.
    state_sketches: dict[str, str] | None = None
    buffer_sketches: str | None = None  # By position in the latest `sketched_buffers`.
    sketched_buffers: list[SketchedBuffer] | None = None  # Written when they change.
    no_gradients: Sequence[int] = ()  # Positions with no gradient.
    partial_gradients: Sequence[int] = ()  # Positions whose gradient is a DTensor's partial sum.
    samples: list[int] | None = None  # For each batch, a sum that ignores order, modulo 2^48.
    labels: int | None = None  # Such a sum of the targets of the step's cross-entropy.
    random: int | None = None  # If the step drew from torch's generators, a digest of their state.
    compute_dtypes: Sequence[str] = ()  # On the first 4 steps: of gradient compression and TF32.
    kinks: bool | None = None  # On the first 4 steps: whether the gradient may jump, as at a ReLU.


class BaselineEvent(StepEvent):
    """Step 0: the weights before the first update, in the fields of `step`."""

    TYPE = "baseline"
    constant: Sequence[int] = ()  # Positions whose values are all the same.


class SettingsEvent(Event):
    """An optimizer's settings. Written again when any but a learning rate changes."""

    TYPE = "settings"
    optimizer: int
    kind: str  # Its class, or `by hand`.
    groups: list[dict[str, Any]]  # The plain settings of each parameter group.


class OverflowEvent(Event):
    """Written at `unscale_`, since a rank can block before its step ends."""

    TYPE = "overflow"
    step: int
    found: bool
    scale: float | None = None


class OutputRow(NamedTuple):
    """What a module returned."""

    name: str
    rows: int
    columns: int
    dtype: str


class OutputsEvent(Event):
    """With `--module-outputs`: an outermost call of a module has returned."""

    TYPE = "outputs"
    step: int  # The one under way.
    training: bool
    random: bool = False  # The pass drew random numbers.
    modules: list[OutputRow]  # In the order of their return.
    sketches: str  # Packed, as `weight_sketches`.


class EpochEvent(Event):
    """The first batches of a pass over a DataLoader that steps have trained on.

    After 50 such passes, one is recorded in every 1,000 steps.
    """

    TYPE = "epoch"
    steps: list[int]  # For each of those batches, the step in which it was drawn.
    sizes: list[int]  # For each, how many of its first samples the three arrays hold.
    indices: str  # Packed uint32: each sample's index plus 1. In all three, 0 is unknown.
    samples: str  # Packed uint32: a hash of each sample's tensors.
    labels: str  # Packed uint32: a hash of its smallest tensor, unless the batch is sorted by it.
    dataset: int  # A number for the dataset object.
    # Grows when a checkpoint is read or another optimizer trains, after which data may start over.
    stage: int = 0
    length: int | None = None  # Of a dataset that is not iterable.
    batches: int | None = None  # In the whole pass, where one of torch's samplers knows it.
    iterable: bool = False  # The dataset is.
    workers: int = 0
    sampler: str | None = None  # The class of the innermost sampler, or of an iterable dataset.
    shuffle: bool = False  # Its settings ask for a random order.
    repeats: bool = False  # They ask for repeated samples, or for sampling with replacement.
    shard: SamplerShard | None = None
    seed: int | None = None  # The sampler's.
    epoch: int | None = None  # What its `set_epoch` was given.
    # By name, each random generator that forked workers drew from for their second batch: for each
    # worker, a hash of its state after that.
    generators: dict[str, list[int]] | None = None


class Container(NamedTuple):
    """A list, dict, deque or cache of tensors or arrays, which the script's variables lead to."""

    name: str
    items: int
    bytes: int  # Estimated from a few items.
    capacity: int | None  # The most items that it or its owner declares.
    on_gpu: bool  # Most of those bytes are.


class MemoryEvent(Event):
    """The bytes in use after a step: every fourth at first, later about every 30 s."""

    TYPE = "memory"
    step: int
    host: int | None = None  # Resident, without mapped files and shared memory.
    workers: int | None = None  # Likewise, of the workers of the DataLoader that it trains on.
    device: int | None = None  # In tensors, by torch's CUDA allocator.
    # Left on the host or under its cgroup's limit. Read again only when the use has grown.
    host_free: int | None = None
    device_free: int | None = None  # The device's size, less the allocator's peak.
    kept_losses: int = 0  # How many of the losses of the last 8 such steps are still referred to.
    batch_values: int | None = None  # In the first tensor of the last batch.
    batch_number: int | None = None  # That batch's in its epoch, unless the dataset is iterable.
    allocated: int | None = None  # Private address space on the host, whether touched or not.
    containers: list[Container] | None = None  # The largest. Looked for as the memory grows.


class DiskEvent(Event):
    """The room for checkpoints, after one was saved."""

    TYPE = "disk"
    step: int
    folder: str  # The checkpoint's.
    free: int  # Bytes.
    kept: int  # The bytes of the checkpoints that this process has saved there, and that remain.


class UnreachedModule(Record):
    """A largest module in which no trainable parameter had a gradient but zeros."""

    model: str
    name: str
    parameters: list[str]  # Those, by their names in the model.
    # It has others, which learn. Only parameters that are directly its own are listed.
    partial: bool = False
    # How it ran: `grad`, `no_grad`, `checkpoint` (reentrant, with no graph), or `never`. It is
    # `bypassed` if only the layer around it ran. Left out where calls cannot be seen.
    ran: str | None = None
    training: bool = True
    adapter: bool = False  # It is, or holds, the trainable part of a frozen layer.
    library: bool = False  # The module that would call it comes from an installed package.
    ignored: bool = False  # It runs on what other parts learn, and nothing is computed from it.


class UnreachedEvent(Event):
    """Some parameters have lacked gradients for a while, so one step's forward calls were noted."""

    TYPE = "unreached"
    step: int
    modules: list[UnreachedModule]


class UnsteppedEvent(Event):
    """One of several ranks has an optimizer and has run 4, 8, 16, ... passes, but taken no step."""

    TYPE = "unstepped"
    passes: int
    parameters: list[str]  # Those in an optimizer that have gradients.
    digest: str  # Of the first few of them.


class EvalModule(Record):
    """A largest module in eval mode that is being trained, and has layers that go by the mode."""

    model: str
    name: str  # Empty for the whole model.
    layers: list[str]  # `dropout`, `BatchNorm` or both.


class ModeEvent(Event):
    """What an optimizer trains in eval mode from this step on. Written when that changes."""

    TYPE = "mode"
    step: int
    optimizer: int
    modules: list[EvalModule]
    first: bool = False  # It is the optimizer's first step with these parameters.
    # Whether a pass without gradients followed the last call of `eval`, where that was seen.
    validated: bool | None = None


class ExtraForwardsEvent(Event):
    """A BatchNorm layer's statistics were updated more often than in the steps around this one."""

    TYPE = "extra_forwards"
    step: int  # The one under way.
    model: str
    layer: str
    writes: int  # How many more times its count of batches was written to.
    no_grad: int | None = None  # Its extra calls in train mode without gradients, if watched.
    at_start: int = 0  # How many more times the count was written to up to the first step.


## Copies of the model


class CopyRow(NamedTuple):
    """One parameter of a copy."""

    name: str
    shape: Sequence[int]  # Of the whole, if it is a DTensor.
    dtype: str


class CopyEvent(Event):
    """A model that no optimizer trains is in use. It may be meant to follow the trained one."""

    TYPE = "copy"
    number: int  # In this process. A model that takes another's place keeps its number.
    model: str  # Its class.
    rows: list[CopyRow]  # Without the parameters that it shares with a trained model.
    within: str = ""  # Its name in the trained model, if it is a part of that.
    engine: str | None = None  # `vLLM` or `SGLang`.
    device: str | None = None
    stack: Sequence[Frame] = ()  # The script's own frames at its first call.


class Refresh(NamedTuple):
    """A sign that a copy was written to, whether or not that changed a value."""

    step: int  # The one under way; 0 in a process that takes none.
    time: float
    # `load`, `partial_load` (keys were missing), `write`, `received` or `replaced`. `cast` has
    # changed only its dtype.
    how: str


class CopyReadEvent(Event):
    """A copy's weights as it was called. Written at its first calls, and then ever more rarely."""

    TYPE = "copy_read"
    number: int
    step: int = 0  # As in a `Refresh`.
    uses: int = 0  # The steps in which it was called so far; its calls, where there are no steps.
    digests: str | None = None  # Packed uint64. Both are left out if no value has changed.
    norms: str | None = None  # Packed float32.
    refreshes: Sequence[Refresh] = ()  # Since the reading before.
    unused: list[int] | None = None  # Positions whose layers have not run. Written on change.
    adapters: int = 0  # How many LoRA adapters an engine has been given, beside these weights.


## What the probe leaves out


class CapturedEvent(Event):
    """An optimizer was captured in a CUDA graph, whose replays run no hook."""

    TYPE = "captured"
    step: int


class ThinnedEvent(Event):
    """From `step` on, only steps whose number is a multiple of `every` have `what`."""

    TYPE = "thinned"
    step: int
    every: int
    # `detail` (the packed arrays), `measures` (any digest), or `frozen` (a reading of
    # [frozen parameters](performance.md#frozen-parameters)).
    what: str
    # `length`, `disk`, `size_cap`, `time`, `frozen`, or `finding` where an alarm suspends it.
    reason: str
    without_kernel: str | None = None  # Why a time budget is on by default.


class CostEvent(Event):
    """Under `tracker doctor`: what a step cost."""

    TYPE = "cost"
    step: int
    seconds: float
    instruments: dict[str, float]  # The seconds in each.
    kernel: str | None = None  # The checksum's: `c`, `triton` or `torch`.


class InstrumentFailedEvent(Event):
    """An instrument was turned off. A process that takes a rank repeats these in its new log."""

    TYPE = "instrument_failed"
    instrument: str
    reason: str
    traceback: str = ""


class SwitchedOffEvent(Event):
    """The user has switched instruments off."""

    TYPE = "switched_off"
    instruments: list[str]


## Collectives, stalls and endings


class GroupEvent(Event):
    """A process group that this rank is in."""

    TYPE = "group"
    # After a second `init_process_group`, names end in `/2`. The gloo half of a group that also has
    # NCCL is one more group, whose name ends in `/gloo`.
    name: str
    ranks: list[int]
    description: str | None = None


class Collective(Record):
    """A collective, send or receive as one rank issued it."""

    step: int
    group: str | None = None
    seq: int | None = None  # Its number in the group.
    op: str  # `all_reduce`, `send`, ...
    peer: int | None = None  # Of a send or receive: the other's global rank.
    shape: list[int] | None = None
    dtype: str | None = None
    tag: int | None = None
    site: str | None = None  # The script's `file:line`.
    backend: str | None = None  # Unless gloo.
    members: list[int] | None = None  # Of a group that is still being made: its ranks.
    started: bool | None = None  # Of a pending call on CUDA: the GPU has come to it.


class CollectivesEvent(Event):
    """All calls of the first 3 steps; later the last 24, at a stall, an exception and exit."""

    TYPE = "collectives"
    entries: list[Collective]


class CallEvent(Event, Collective):
    """A call that is about to start, if one like it has not yet followed one like the last.

    It has the fields of a `Collective`.
    """

    TYPE = "call"
    channel: str  # Its group (with `/nccl` on NCCL), or its group, sender, receiver and tag.
    after: int | None = None  # A hash of the call before.
    options: str | None = None  # The reduction, or the root.
    # On gloo, of an `all_to_all` or a `reduce_scatter` of a list: the number of values for each
    # rank, or one number for all. Up to 400 such calls are logged besides the others.
    sends: list[int] | int | None = None
    receives: list[int] | int | None = None  # Likewise, from each rank.
    no_optimizer: bool = False  # The process has made none yet.
    last: bool = False  # It is the final one of 400.


class IssuedEvent(Event):
    """The number of calls so far on each channel."""

    TYPE = "issued"
    issued: dict[str, int]


class HeartbeatEvent(Event):
    """The rank is alive. Written every 2 s, or every 10 s while steps complete."""

    TYPE = "heartbeat"
    step: int  # The one in progress.
    progress: int  # A count that grows with it, and with each logged value.
    issued: dict[str, int] | None = None  # The counts of `issued` that have changed.
    idle: float | None = None  # In a pause: its seconds.
    still: float | None = None  # In a pause: the seconds without a sign of work.
    cpu: float | None = None  # In a pause: the cores in use.
    site: str | None = None  # In a pause: the script's `file:line`.
    interactive: bool = False  # It waits at a prompt or in a notebook.


class Frame(Record):
    """One frame of a stack."""

    file: str
    line: int | None = None
    function: str
    own: bool = False  # It is the user's code, not a library's.
    code: str | None = None


class StallEvent(Event):
    """Where a paused rank is, until its `progress` grows."""

    TYPE = "stall"
    step: int
    progress: int
    stack: Sequence[Frame] = ()
    reached: dict[str, int] | None = None  # Each group's last `seq`.
    pending: Sequence[Collective] = ()  # Its incomplete calls.
    blocked: bool = False  # It waits for the first of them.
    in_torch: bool = False  # It is at a place where torch may wait.
    exhausted: bool = False  # Its DataLoader has ended.
    handling: str | None = None  # The exception that it is handling.
    gpu: str | None = None  # On CUDA: `idle`, `busy`, or the phase that the device is in.
    queued: dict[str, int] | None = None  # Each channel's first `seq` that the GPU has not come to.
    timeout: tuple[float, float] | None = None  # When NCCL's first timeout is due, and its seconds.
    unrecorded: bool = False  # The Flight Recorder shows no NCCL call.


class FailedChild(Record):
    """A process whose failure a launcher reports."""

    pid: int
    code: int


class ExceptionEvent(Event):
    """An exception ends the process."""

    TYPE = "exception"
    step: int | None = None
    error: str  # Its type.
    message: str = ""
    site: str | None = None
    traceback: str = ""
    handled: bool = False  # The script was still handling it.
    module: str | None = None  # For a device mismatch: the module whose tensors are apart.
    devices: dict[str, list[str]] | None = None  # The names of that module's tensors, by device.
    children: Sequence[FailedChild] = ()  # From a launcher, the first to fail first.


class ExitEvent(Event):
    """The process ends, if only by `os._exit`."""

    TYPE = "exit"
    code: int | bool | None = None  # `true` is 1, as from `sys.exit(True)`.
    # Its work is done, so `reaped` does not count: it goes on to another trial, has handed a result
    # to its pool, or will be killed by a framework.
    dismissed: bool = False


## Logged by the script


class MetricsEvent(Event):
    """Numbers that the script logged."""

    TYPE = "metrics"
    step: int | None = None  # The caller's.
    train_step: int | None = None  # The steps that the rank had completed.
    # `tracker`, `tensorboard`, `wandb`, `lightning`, `transformers`, `accelerate`, `ray`, `import`.
    source: str | None = None
    values: dict[str, int | float]


class PackedMetricsEvent(Event):
    """Many numbers: a call with many keys, or part of an import. A row is as one `metrics`."""

    TYPE = "packed_metrics"
    step: int | None = None  # Of every row, if there are no `steps`.
    train_step: int | None = None
    source: str | None = None
    keys: list[str]  # The columns.
    values: str  # Packed float64, row after row.
    steps: str | None = None  # Packed int64, one for each row. -2^63 is none.
    times: str | None = None  # Packed float64, one for each row, unless all are at `time`.
    # Packed uint32, unless every row has every key: for each value, its row times the number of
    # keys, plus its column.
    cells: str | None = None


class DefineMetricEvent(Event):
    """How the script wants a metric charted. What it leaves out stays as an earlier one set it."""

    TYPE = "define_metric"
    name: str  # A key, or the start of keys followed by `*`.
    step_metric: str | None = None  # The key of the metric on its x axis.
    step_sync: bool | None = None  # Unless false, a step without that metric takes its last value.
    hidden: bool | None = None  # Its chart is drawn only when asked for.
    overwrite: bool = False  # Earlier events of this name no longer count.


class MediaEvent(Event):
    """A histogram, text, image, sound, video, figure or table that the script logged."""

    TYPE = "media"
    step: int | None = None
    train_step: int | None = None
    key: str
    kind: str  # `histogram`, `text`, `image`, `audio`, `video`, `figure` or `table`.
    edges: list[float] | None = None
    counts: list[int | float] | None = None
    text: str | None = None
    file: str | None = None  # In `media/`, relative to the run's folder. A figure is Plotly's JSON.
    caption: str | None = None
    columns: list[str] | None = None  # A table's, all different.
    # A cell is any JSON. Media is an object with `_type`, which is a `kind`, `file` and `caption`.
    rows: list[list[Any]] | None = None
    first_row: int = 0  # The number of the first of `rows`: a long table takes several events.
    incremental: bool = False  # The rows add to those that were logged under this key before.


class FileEvent(Event):
    """A file that the script saved. It takes the place of any earlier one of that name."""

    TYPE = "file"
    name: str  # Its path, relative to `run.dir`.
    file: str  # Its copy in `media/`, relative to the run's folder.
    bytes: int
    masked: bool = False  # The copy differs from the file, which held a secret.


class AlertEvent(Event):
    """The script called `alert`."""

    TYPE = "alert"
    step: int | None = None  # The step that it had last logged.
    title: str
    text: str = ""
    severity: str = "info"  # `info`, `warning` or `error`.
    wait: float = 0.0  # Seconds in which no rank's alert of the same title counts.


class ConsoleEvent(Event):
    """Lines that the process printed."""

    TYPE = "console"
    stream: str | None = None  # `stdout` or `stderr`.
    train_step: int | None = None
    lines: list[str]


class SystemEvent(Event):
    """A sample of a process's use of the machine."""

    TYPE = "system"
    pid: int | None = None  # In the supervisor's log: the process that it describes.
    # `cpu_percent`, `memory_bytes`, and for each GPU `gpu.<n>.percent` and `gpu.<n>.memory_bytes`.
    values: dict[str, float]


## Code and environment


class SourceFile(Record):
    """One file of the job, or its uncommitted change. Secrets are masked."""

    path: str  # Within the project.
    role: str = ""  # `script`, `config`, `module`, `notebook`, or `logged` by `log_code`.
    digest: str | None = None  # The SHA-256 of its text.
    text: str | None = None  # Left out if another event of the run has it, by its digest.
    note: str | None = None  # Why its text is not recorded, or why that may not be what ran.


class Package(NamedTuple):
    """An installed distribution."""

    name: str
    version: str
    source: str | None  # The URL or folder that it was installed from, unless an index.


class CodeEvent(Event):
    """The fields that `sources`, `diff` and `environment` share."""

    attempt: int = 0  # Of a driver: the attempt that it belongs to.


class SourcesEvent(CodeEvent):
    """More of [the job's own files](changes.md). It has the fields of a `CodeEvent`."""

    TYPE = "sources"
    files: Sequence[SourceFile] = ()


class DiffEvent(CodeEvent):
    """What was not committed when the job was launched. It has the fields of a `CodeEvent`."""

    TYPE = "diff"
    commit: str = ""
    files: Sequence[SourceFile] = ()  # The text of each is a unified diff against the commit.


class EnvironmentEvent(CodeEvent):
    """What the job's interpreter runs with. It has the fields of a `CodeEvent`."""

    TYPE = "environment"
    values: dict[str, str]  # Such as `python`, `cuda`, `gpu` and `$NCCL_ALGO`.
    packages: Sequence[Package] = ()


## Checkpoints


class SavedTensor(NamedTuple):
    """One tensor of a checkpoint."""

    key: str
    shape: Sequence[int]
    dtype: str
    digest: str


class SavedState(Record):
    """One entry of an optimizer's state, for each parameter that has it in one dtype."""

    key: str  # Such as `exp_avg`. It is empty for the tensor that is updated.
    dtype: str
    owners: str  # Packed uint64: positions in the optimizer's `parameters`.
    sizes: str  # Packed uint64.
    digests: str  # Packed uint64. Under `step`, the counts themselves.


class SavedOptimizer(Record):
    """An optimizer's state dict in a checkpoint, or a live optimizer."""

    states: int  # How many parameters have state.
    lr: float | None = None
    initial_lr: float | None = None
    # A `saved` event has none of the rest.
    settings: Sequence[str] = ()  # The keys of its first parameter group.
    # In its own order: their names, or `#` and a position where there is no name.
    parameters: Sequence[str] = ()
    tensors: Sequence[SavedState] = ()


class CheckpointEvent(Event):
    """The fields that `saved` and `loaded` share."""

    path: str
    step: int  # The steps that the rank had completed.
    tensors: Sequence[SavedTensor] = ()
    optimizers: Sequence[SavedOptimizer] = ()
    schedulers: Sequence[int | float] = ()  # The `last_epoch` of each.
    scales: Sequence[float] = ()  # Of its gradient scalers.
    unread: bool = False  # Something that may hold weights was left out.
    distributed: bool = False  # It is from `torch.distributed.checkpoint`.


class SavedEvent(CheckpointEvent):
    """`torch.save`, safetensors, `torch.distributed.checkpoint` or Lightning has written weights.

    That is a module or its state dict, a dict in which some key holds `weight` or `bias` or names a
    parameter, or an empty dict after a step. It also has the fields of a `CheckpointEvent`.
    """

    TYPE = "saved"
    bytes: int | None = None
    automatic: bool = False  # A framework chose its contents.
    background: bool = False  # Another thread wrote it, so it may be of an earlier step.
    # In a driver: the tensors, by position, that are unchanged since before its first worker.
    untouched: list[int] | None = None


class LoadedEvent(CheckpointEvent):
    """Such a checkpoint, or an optimizer's state dict alone, has been read.

    It has the fields of a `CheckpointEvent`.
    """

    TYPE = "loaded"
    # By `safe_open`, so the script may have read none of it. Of a large file, `tensors` has only
    # the smallest.
    opened: bool = False


class TrainingStateEvent(Event):
    """What is in force on a rank when it saves an optimizer's state."""

    TYPE = "training_state"
    step: int
    optimizers: Sequence[SavedOptimizer] = ()
    buffers: Sequence[SavedTensor] = ()  # The persistent ones of the models that are trained.
    apart: bool = False  # The script saved the state so that the weights can be read without it.
    epoch_length: int | None = None  # The batches in the DataLoader that it trains on.
    exhausted: bool = False  # The last DataLoader has ended.


class RenamedEvent(Event):
    """The file of the `saved` event with this `path` and `step` has moved."""

    TYPE = "renamed"
    path: str
    step: int
    to: str


class ResumedEvent(Event):
    """What is in force at the first update after a load."""

    TYPE = "resumed"
    step: int
    optimizer: int
    digests: str  # Packed uint64.
    states: int | None = None
    lr: float | None = None
    initial_lr: float | None = None
    schedulers: Sequence[int | float] = ()
    filled: bool | None = None  # A module took a state dict.
    elsewhere: bool | None = None  # That module is not being trained.
    continued: bool = False  # The optimizer has stepped before, and has taken no state since.
    optimizers: int = 1  # How many are not `continued`. Each has an event, at its own first update.
    later: bool = False  # It is not the first of those.
    state: SavedOptimizer | None = None
    buffers: Sequence[SavedTensor] = ()  # Each as it was before any forward pass, and as it is now.
    epoch_length: int | None = None  # The batches in the DataLoader that it trains on.
    shuffled: bool = False  # That DataLoader's `shuffle`, as in `epoch`.
    repeats: bool = False  # Likewise.
    iterable: bool = False  # Likewise.


class RewrittenEvent(Event):
    """Weights that the script itself changed between a resumed optimizer's first two updates."""

    TYPE = "rewritten"
    step: int  # As in the `resumed` event.
    optimizer: int
    parameters: Sequence[str] = ()


class HeldEvent(Event):
    """A driver's own weights."""

    TYPE = "held"
    when: str  # `eval` at its first call of that, or `exit`.
    tensors: Sequence[SavedTensor] = ()
    untouched: list[int] | None = None  # As in `saved`.
