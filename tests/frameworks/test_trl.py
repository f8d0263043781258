"""TRL's trainers with LoRA, under DDP and FSDP2. One job holds several independent faults."""

import json
from statistics import mean
from types import SimpleNamespace

import pytest

from tests.frameworks.case import JOBS, torchrun
from tests.frameworks.jobs.witness import FAULT_RANK, FAULT_STEP
from tests.support.environments import environment
from tests.support.launcher import Launcher
from tests.support.scripts import Logged
from tracker.logs.folder import DataFolder
from tracker.monitor import Monitor
from tracker.runners.probe.events import InstrumentFailedEvent, StepEvent

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(3600)]

TRAINERS = ("sft", "dpo", "grpo")
PRELOAD = (
    *(f"trl.trainer.{trainer}_trainer" for trainer in TRAINERS),
    *(f"transformers.models.{model}.modeling_{model}" for model in ("llama", "glm4_moe")),
    "torch.distributed.checkpoint.state_dict",
)
DECODER = "base_model.model.model"
NORM = [f"{DECODER}.norm.weight"]


def adapters(*layers):
    return [f"{DECODER}.layers.{one}.lora_{half}.default.weight" for one in layers for half in "AB"]


@pytest.fixture(scope="module")
def launcher():
    launcher = Launcher(environment("peft"), PRELOAD)
    yield launcher
    launcher.close()


@pytest.fixture(scope="module")
def bases(launcher, tmp_path_factory):
    path = tmp_path_factory.mktemp("bases")
    launcher.record(DataFolder(path / "data"), JOBS / "trl_base.py", path, probe=False)
    return path


@pytest.fixture(params=TRAINERS)
def trainer(request):
    return request.param


@pytest.fixture(params=("ddp", "fsdp2"))
def strategy(request):
    return request.param


@pytest.fixture
def train(launcher, bases, data, trainer, strategy):
    """Each call is one more attempt of the same run."""
    folder = data.new_run()
    same_run = SimpleNamespace(path=data.path, new_run=lambda: folder)

    def train(options, base="dense"):
        job = f"--trainer {trainer} --strategy {strategy} {options}".split()
        script = JOBS / "trl_trainer.py"
        run = launcher.record(same_run, script, "--base", bases / base, *job, ranks=2)
        assert not Logged(folder).events(InstrumentFailedEvent)
        return run

    return train


def found(findings):
    """Of the alarms, in no order, since independent faults have none."""
    return sorted(
        (one.kind, one.job_step, list(one.parameters)) for one in findings if one.is_alarm
    )


def assert_recorded_as_logged(folder, cwd, steps):
    logged = [json.loads(line) for line in (cwd / "reported-0.jsonl").read_text().splitlines()]
    assert [row["step"] for row in logged] == list(range(1, steps + 1))
    recorded = Logged(folder).events(StepEvent)
    for row in logged:
        first, second = (one for one in recorded if one.job_step == row["step"])
        own = mean([first.loss, second.loss]), first.grad_norm, first.lr
        assert own == pytest.approx((row["mean_loss"], row["grad_norm"], row["lr"]), 1e-4, 1e-6)


def test_a_healthy_job_that_resumes_is_recorded_as_the_trainer_logged_it(train, trainer, data):
    """It is stopped within its first epoch, and ends in its second or later."""
    more = ",Bf16,ShardedSaves,Average" if trainer == "sft" else ""
    options = f"--steps 20 --accumulate 2 --save 4 --add Checkpointing{more}"
    train(f"{options} --stop 4")

    run = train(f"{options} --resume out/checkpoint-4")

    assert found(run.assessment.findings) == []
    assert (run.assessment.attempts, run.assessment.layout) == (2, "dp2")
    assert_recorded_as_logged(run.folder, data.path.parent, 20)


@pytest.mark.parametrize(
    ("trainer", "options", "base"),
    [
        pytest.param("sft", "--save 8 --add Balancing,BestAtEnd", "experts", id="sft-experts"),
        pytest.param("dpo", "--reference model", "dense", id="dpo-second_model"),
        pytest.param("dpo", "--reference synced --add Resharding", "dense", id="dpo-synced"),
        pytest.param("grpo", "--add Rollouts", "dense", id="grpo-rollouts"),
    ],
)
def test_a_healthy_look_alike_raises_no_alarm(train, data, options, base):
    run = train(f"--steps 24 {options}", base)

    assert found(run.assessment.findings) == []
    assert_recorded_as_logged(run.folder, data.path.parent, 24)


# Options; the layers that are not trained; the second epoch's first step; what the copy lacks.
OWN_FAULTS = {
    "sft": (
        "FusedMlp,OwnLoader,AverageOfAdapters",
        adapters("0.mlp.up_proj"),
        13,
        (3, NORM),
    ),
    "dpo": (
        "BothFactorsZero,OwnLoader,PrefixedSync --reference model --add Dropout",
        adapters("0.mlp.up_proj"),
        13,
        (
            5,
            adapters("0.self_attn.q_proj", "0.self_attn.v_proj")
            + adapters("1.self_attn.q_proj", "1.self_attn.v_proj", "1.mlp.up_proj")
            + NORM,
        ),
    ),
    "grpo": (
        "ReentrantLayer,ReseededSampler,RolloutsWithoutValues",
        adapters("0.self_attn.q_proj", "0.self_attn.v_proj", "0.mlp.up_proj"),
        33,
        (3, adapters("1.self_attn.v_proj")),
    ),
}


def test_the_faults_of_one_job_are_each_found(train, trainer, strategy):
    own, untrained, second_epoch, stale = OWN_FAULTS[trainer]

    run = train(f"--steps 62 --save 32 --fault ShortSchedule,OwnStep,Snapshots,UnsavedNorm,{own}")

    # Under FSDP2 each of the Trainer's checkpoints has one more file, with all that is trained.
    incomplete = [("incomplete_checkpoint", 32, NORM)] if strategy == "ddp" else []
    assert found(run.assessment.findings) == [
        *incomplete,
        ("memory_growth", pytest.approx(1, abs=8), []),  # fitted to a sample of every fourth step
        ("repeated_data", second_epoch, []),
        ("stale_copy", *stale),
        ("untrained_parameters", 1, untrained),
        ("wrong_mode", 33, []),
        ("zero_learning_rate", 49, []),
    ]


@pytest.mark.parametrize("strategy", ["fsdp2"])
def test_a_last_save_of_the_adapter_alone_lacks_what_else_was_trained(train):
    run = train("--steps 4 --fault UnsavedNorm")

    assert found(run.assessment.findings) == [("incomplete_checkpoint", 4, NORM)]


def test_a_loss_with_nothing_to_learn_from_is_found(train, trainer):
    run = train(f"--steps 6 --fault {'EqualRewards' if trainer == 'grpo' else 'CutOff'}")

    assert found(run.assessment.findings) == [("empty_loss", 1, [])]


@pytest.mark.parametrize(
    ("trainer", "fault", "kind", "reason", "parameters"),
    [
        ("sft", "NoDataSkip", "inexact_resume", "data", []),
        ("sft", "LostScheduler", "stale_checkpoint", "optimizer", []),
        ("dpo", "InitAtBegin", "inexact_resume", "weights", adapters("1.self_attn.q_proj")[1:]),
        ("grpo", "NoDataSkip", "inexact_resume", "data", []),
    ],
)
def test_a_resume_that_is_not_what_was_saved_is_found(train, fault, kind, reason, parameters):
    options = f"--steps 12 --save 4 --fault {fault}"
    train(f"{options} --stop 4")

    run = train(f"{options} --resume out/checkpoint-4")

    assert found(run.assessment.findings) == [(kind, 5, parameters)]
    assert run.alarms[0].evidence["not_restored"] == [reason]


def test_state_that_differs_between_ranks_is_found(train, strategy):
    """Under FSDP2 the optimizer's state has no replica."""
    reset = ",LocalReset" if strategy == "ddp" else ""

    run = train(f"--steps 8 --fault LocalBalancing{reset}", "experts")

    bias = f"{DECODER}.layers.1.mlp.gate.e_score_correction_bias"
    buffers, *others = found(run.assessment.findings)
    assert buffers == ("buffer_desync", 2, [bias])
    kinds = ("optimizer_desync", "replica_desync") if reset else ()
    assert [one[:2] for one in others] == [(kind, FAULT_STEP) for kind in kinds]
    assert all(FAULT_RANK in alarm.ranks for alarm in run.alarms)


def test_a_job_that_imports_trl_after_the_probe_is_seen_alike(cli, data, bases):
    home = environment("peft")
    _, *launch = torchrun(2).split()
    job = [JOBS / "trl_trainer.py", "--base", bases / "dense", "--steps=4", "--fault=UnsavedNorm"]
    variables = home.variables | {"PYTHONPATH": cli.env["PYTHONPATH"]}

    cli("run", "--", home.python, *launch, *job, "--strategy=fsdp2", env=variables)

    (folder,) = data.runs()
    assert found(Monitor(folder).poll().findings) == [("incomplete_checkpoint", 4, NORM)]
    assert_recorded_as_logged(folder, cli.cwd, 4)
