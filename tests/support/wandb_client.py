"""The real W&B client, kept off the network."""

import contextlib
import select
import socket

QUIET = """
import os
import wandb

quiet = wandb.Settings(
    x_disable_stats=True,
    x_disable_meta=True,
    x_disable_machine_info=True,
    x_stats_coreweave_metadata_base_url=os.environ["WANDB_BASE_URL"],
)
"""


@contextlib.contextmanager
def offline_environment(folder):
    """Keeps the W&B client to itself. Its addresses lead to a socket that nobody may call."""
    with socket.create_server(("127.0.0.1", 0)) as nobody:
        folders = ("DIR", "CONFIG_DIR", "DATA_DIR", "CACHE_DIR", "ARTIFACT_DIR")
        address = f"http://127.0.0.1:{nobody.getsockname()[1]}"
        yield {f"WANDB_{name}": str(folder) for name in folders} | {
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_BASE_URL": address,
            "WANDB__STATS_COREWEAVE_METADATA_BASE_URL": address,
            "WANDB__DISABLE_STATS": "true",
            "WANDB__SERVICE_WAIT": "500",
            "WANDB_INIT_TIMEOUT": "500",
            "WANDB_DISABLE_GIT": "true",
            "HOME": str(folder),
        }
        assert not select.select([nobody], [], [], 0)[0]
