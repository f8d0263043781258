"""The config of a script that knows nothing of tracker."""

import sys

import pytest

from tests.support.command_line import torchrun
from tests.support.environments import environment
from tests.support.scripts import TRAINING

PARSER = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=1.0)
parser.add_argument("--seed", type=int, default=0)
"""
HYDRA = """
import hydra, omegaconf
calls = []
omegaconf.OmegaConf.register_new_resolver("draw", lambda: calls.append(1) or len(calls))

@hydra.main(config_path=".", config_name="settings", version_base=None)
def main(cfg):
    assert not calls
    print(cfg.hub.token)
    train_step()

main()
"""
SETTINGS = """
model: {width: 8, d_token: '${model.width}', sizes: ['${model.width}', 2]}
twin: ${model.sizes}
lr: 0.1
seed: ${draw:}
derived: run-${seed}
open: ???
data: ${oc.env:DATA}
hub: {token: made-up-secret}
"""


@pytest.fixture
def config(scripts):
    """Of the one run that a command makes under `tracker run`."""

    def run(*command, **options):
        scripts.start([sys.executable, "-m", "tracker", "run", "--", *command], **options)
        return scripts.run.description.config

    return run


def test_rank_zeros_arguments_are_the_config_and_torchruns_are_not(scripts, config):
    script = scripts.write(
        TRAINING,
        PARSER,
        """
        import os, subprocess, sys
        for name in ("--data", "--acme-key", "--local-rank", "--depth"):
            parser.add_argument(name)
        parser.add_argument("--source", type=argparse.FileType(), default=__file__)
        args = parser.parse_args()
        parser.parse_args([])
        torch.distributed.init_process_group("gloo")
        args.depth, args.data, args.model = 4, torch.ones(2), model
        args.seed += int(os.environ["RANK"])
        tool = "from argparse import *;(p:=ArgumentParser()).add_argument('--lr'); p.parse_args()"
        subprocess.run([sys.executable, "-c", tool], check=True)
        train_step()
        torch.distributed.destroy_process_group()
        """,
    )
    given = ["--lr=0.01", "--data=digits", "--acme-key=madeUpValue12345"]
    wanted = {"lr": 0.01, "seed": 0, "data": "digits", "acme_key": "***", "depth": 4}
    assert config(*torchrun(2, script, *given)) == wanted | {"source": str(script)}


def test_a_spawned_rank_has_its_parents_arguments(scripts, config):
    script = scripts.write(
        PARSER,
        """
        import multiprocessing, os, tracker

        def work():
            tracker.log({"loss": 1})
            os._exit(0)

        if __name__ == "__main__":
            parser.parse_args()
            worker = multiprocessing.get_context("spawn").Process(target=work)
            worker.start(), worker.join()
            os._exit(0)
        """,
    )
    assert config(sys.executable, script, "--seed=3") == {"lr": 1.0, "seed": 3}


def test_what_the_script_sets_outranks_its_arguments_in_a_later_attempt_too(scripts):
    script = scripts.write(
        PARSER,
        """
        import tracker
        args = parser.parse_args()
        run = tracker.init(id="job", config={} if args.seed else {"lr": 4 * args.lr})
        assert run.config == {"lr": 4}
        run.define_metric("loss", summary="min")
        run.log({"loss": args.seed})
        """,
    )
    for seed in (0, 5):
        job = [sys.executable, script, f"--seed={seed}"]
        scripts.start([sys.executable, "-m", "tracker", "run", "--id", "job", "--", *job])
        assert scripts.run.description.config == {"lr": 4.0, "seed": seed}
        assert scripts.run.description.summary == {"loss": 0}


def test_a_script_that_fails_before_it_trains_has_its_arguments(scripts, config):
    script = scripts.write(PARSER, "parser.parse_args(); raise KeyError")
    assert config(sys.executable, script, "--lr=2", code=1) == {"lr": 2.0, "seed": 0}


def test_a_launcher_that_runs_the_script_in_its_own_process_adds_nothing(scripts, config):
    script = scripts.write("import tracker\ndef test_it(): tracker.init(config={'lr': 1})")
    assert config(sys.executable, "-m", "pytest", "-q", script) == {"lr": 1}


def test_a_click_commands_options_are_the_config(scripts, config):
    script = scripts.write("""
        import click, tracker

        @click.command()
        @click.option("--lr", default=1.0)
        def main(lr):
            tracker.log({"loss": lr})

        main()
    """)
    assert config(sys.executable, script, "--lr=0.5") == {"lr": 0.5}


def test_hydras_config_is_read_without_calling_the_scripts_resolvers(scripts, config):
    script = scripts.write(TRAINING, HYDRA)
    script.with_name("settings.yaml").write_text(SETTINGS)
    assert config(sys.executable, script, "model.width=192", env={"DATA": "digits"}) == {
        "model": {"width": 192, "d_token": 192, "sizes": [192, 2]},
        "twin": [192, 2],
        "lr": 0.1,
        "seed": "${draw:}",
        "derived": "run-${draw:}",
        "open": "???",
        "data": "digits",
        "hub": {"token": "***"},
    }
    assert scripts.run.console("stdout") == ["***"]


def test_each_job_of_a_hydra_multirun_has_its_own_config(scripts, cli):
    script = scripts.write(
        HYDRA.replace("train_step()", "__import__('tracker').log({'a': cfg.lr})")
    )
    script.with_name("settings.yaml").write_text(SETTINGS)
    cli("run", "--", sys.executable, script, "--multirun", "lr=1,2")
    told = [run.description for run in scripts.runs]
    assert [(one.config["lr"], one.summary) for one in told] == [(1, {"a": 1}), (2, {"a": 2})]


LORA = """
import sys, torch, peft, transformers as hf
args = hf.HfArgumentParser(hf.TrainingArguments).parse_args_into_dataclasses()[0]
sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
base = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=64, **sizes))
model = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj"]))
rows = torch.randint(64, (8, 8))
if args.do_train:
    hf.Trainer(model, args, train_dataset=[{"input_ids": r, "labels": r} for r in rows]).train()
else:
    model(rows, labels=rows).loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
"""


@pytest.mark.heavy
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("with_trainer", [True, False])
def test_loras_settings_are_in_the_config_and_accelerates_are_not(scripts, config, with_trainer):
    home = environment("peft")
    launch = [home.program("accelerate"), "launch", "--cpu", "--num_processes=1"]
    given = ["--output_dir=out", "--max_steps=2", "--use_cpu", "--report_to=none"]
    given += ["--remove_unused_columns=False", f"--do_train={with_trainer}"]
    found = config(*launch, scripts.write(LORA), *given, env=home.settings)
    lora = found["peft_config"]["default"]
    assert (lora["r"], lora["lora_alpha"], lora["target_modules"]) == (4, 8, ["q_proj"])
    assert (lora["peft_type"], found["max_steps"]) == ("LORA", 2)
    assert not {"num_processes", "training_script"} & found.keys()


@pytest.mark.heavy
@pytest.mark.timeout(3600)
def test_typers_options_are_the_config(scripts, config):
    script = scripts.write("import typer\ndef main(lr: float = 1.0): ...\ntyper.run(main)")
    assert config(environment("peft").python, script, "--lr=3") == {"lr": 3}


@pytest.mark.parametrize("keys", ["config_exclude_keys=['seed']", "config_include_keys=['lr']"])
@pytest.mark.parametrize("is_rank_first", [False, True])
def test_an_option_that_init_excludes_is_in_no_log(scripts, config, keys, is_rank_first):
    script = scripts.write(
        TRAINING,
        PARSER,
        "import tracker; parser.set_defaults(seed=24_681_357); args = parser.parse_args()",
        "torch.distributed.init_process_group('gloo')" * is_rank_first,
        f"tracker.init(config=args, {keys}); train_step()",
    )
    assert config(*torchrun(1, script)) == {"lr": 1.0}
    # The script is stored too, where the number has underscores.
    assert not any(b"24681357" in log.path.read_bytes() for log in scripts.run.folder.logs())


def test_arguments_that_wait_for_an_init_are_written_if_the_rank_fails_first(scripts, config):
    script = scripts.write(
        PARSER,
        """
        import torch, tracker
        parser.parse_args()
        torch.distributed.init_process_group("gloo")
        raise RuntimeError
        """,
    )
    assert config(*torchrun(1, script), code=1) == {"lr": 1.0, "seed": 0}
