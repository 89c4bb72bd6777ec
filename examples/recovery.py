"""Trains the language model twice, injects faults into the second run, and plots both.

The second run loses a worker, is then killed between two checkpoints, and resumes on four hosts
instead of two.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from matplotlib.figure import Figure

import hosts

EXAMPLES_DIRECTORY = Path(__file__).parent


@contextmanager
def start_worker():
    """Starts a worker, and yields its address and its process."""
    command = [sys.executable, "-m", "feedline.cli", "serve", EXAMPLES_DIRECTORY / "pipelines.py"]
    command += ["--port=0", "--processes=1", "--log-level=warning"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            words = process.stdout.readline().split()
            yield words[words.index("on") + 1], process
        finally:
            process.terminate()


def run_training(host_count, arguments, on_step=lambda step, host_processes: None):
    """Runs language_model.py with `arguments` on `host_count` hosts, and returns its log.

    `on_step` is called with each logged step and the hosts' processes, which it may kill.
    """
    log = []
    command = [EXAMPLES_DIRECTORY / "language_model.py", *arguments]
    with hosts.launch_hosts(host_count, command, stdout=subprocess.PIPE) as host_processes:
        for line in host_processes[0].stdout:
            if line.startswith(b"{"):
                log.append(json.loads(line))
                on_step(log[-1]["step"], host_processes)
        if any(process.wait() > 0 for process in host_processes):
            sys.exit("A host failed.")
    return log


def run_experiment(step_count, worker_kill_step, job_kill_step):
    """Returns the logs of the three runs by name. Training lasts for `step_count` steps.

    The second run loses a worker at `worker_kill_step`, and is killed at `job_kill_step`.
    """
    with (
        start_worker() as (first_address, first_worker),
        start_worker() as (second_address, _),
        tempfile.TemporaryDirectory() as directory,
    ):

        def inject_fault(step, host_processes):
            targets_by_step = {worker_kill_step: [first_worker], job_kill_step: host_processes}
            for process in targets_by_step.get(step, []):
                process.kill()

        flags = [f"--steps={step_count}", f"--every={step_count // 6}"]
        flags += ["--workers", first_address, second_address, "--checkpoints"]
        return {
            "undisturbed": run_training(2, [*flags, f"{directory}/baseline"]),
            "killed": run_training(2, [*flags, f"{directory}/faulty"], inject_fault),
            "resumed": run_training(4, [*flags, f"{directory}/faulty"]),
        }


def get_series(log, key):
    """Returns the values of `key` in `log`, by step."""
    return {line["step"]: line[key] for line in log if key in line}


def compute_loss_differences(logs, name):
    """Returns, by step, how far the loss of `logs[name]` is from that of the undisturbed run."""
    baseline = get_series(logs["undisturbed"], "loss")
    return {
        step: abs(loss - baseline[step]) for step, loss in get_series(logs[name], "loss").items()
    }


def plot_losses(logs, worker_kill_step, job_kill_step, path):
    """Plots the losses in `logs` to `path`, and marks `worker_kill_step` and `job_kill_step`."""
    figure = Figure(figsize=(8, 5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    line_styles = {
        "undisturbed": ("Undisturbed, 2 hosts", "0.8", 5),
        "killed": ("Disturbed, 2 hosts", "tab:blue", 1),
        "resumed": ("Resumed, 4 hosts", "tab:orange", 1),
    }
    for name, (label, color, width) in line_styles.items():
        losses, eval_losses = get_series(logs[name], "loss"), get_series(logs[name], "eval_loss")
        top.plot(*zip(*losses.items(), strict=True), color=color, linewidth=width, label=label)
        top.scatter(list(eval_losses), eval_losses.values(), 30 * width, color, zorder=3)
        if name != "undisturbed":
            differences = compute_loss_differences(logs, name)
            bottom.plot(list(differences), list(differences.values()), ".", color=color, ms=3)
    for step, event in ((worker_kill_step, "worker killed "), (job_kill_step, "job killed ")):
        top.axvline(step, color="black", linestyle=":", linewidth=1)
        top.text(step, 0.95, event, ha="right", transform=top.get_xaxis_transform())
    top.set(ylabel="Loss (dots: held-out manual)")
    top.legend(frameon=False)
    bottom.set(xlabel="Step", ylabel="Difference")
    figure.savefig(path)


def main(flags):
    worker_kill_step, job_kill_step = flags.steps // 4, flags.steps * 3 // 5
    logs = run_experiment(flags.steps, worker_kill_step, job_kill_step)
    flags.logs.write_text(json.dumps(logs))
    plot_losses(logs, worker_kill_step, job_kill_step, flags.plot)
    baseline = get_series(logs["undisturbed"], "data")
    for name in ("killed", "resumed"):
        data = get_series(logs[name], "data")
        max_difference = max(compute_loss_differences(logs, name).values())
        print(
            f"{name}: steps {min(data)} to {max(data)}, "
            f"{sum(data[step] != baseline[step] for step in data)} with other batches, "
            f"losses within {max_difference:.1e} of the undisturbed run"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--plot", type=Path, default="recovery.png")
    parser.add_argument("--logs", type=Path, default="recovery.json")
    main(parser.parse_args())
