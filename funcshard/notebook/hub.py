"""The process that relays messages between a kernel and its live ranks.

It is run by its path and imports nothing of funcshard, which spares it the import of torch.
"""

import os
import shutil
import signal
import sys
import threading
import time


def end_with_kernel(kernel: int, folder: str) -> None:
    """When the parent ends, even by `kill -9`, remove `folder` and end this process group."""

    def watch() -> None:
        while os.getppid() == kernel:
            time.sleep(0.2)
        shutil.rmtree(folder, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def main(kernel: int, folder: str) -> None:
    end_with_kernel(kernel, folder)
    from ipyparallel.controller.app import IPController

    IPController.launch_instance(
        [
            f"--profile-dir={folder}",
            "--ip=127.0.0.1",
            "--location=127.0.0.1",
            "--usethreads",
            "--nodb",  # Or it would keep every tensor that was pulled.
            "--ping=250",  # A rank is registered at its first heartbeat, in milliseconds.
            # The kernel watches the processes themselves, so one that is paused is not dropped.
            f"--HeartMonitor.max_heartmonitor_misses={sys.maxsize}",
        ]
    )


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
