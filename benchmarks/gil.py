"""How much of the daemon's CPU time holds the GIL, which caps a mount on many cores."""

import signal
import subprocess
from pathlib import Path

import psutil

from benchmarks import distant_server, harness

SAMPLES_PER_SECOND = 500


def seconds_in_one_read(url: str, samples: Path) -> tuple[float, float]:
    """With the GIL held, and on the CPU. A holder that is waiting for a core counts too."""
    with harness.fresh_mount(url) as mount:
        daemon = psutil.Process(mount.pid)
        command = ["py-spy", "record", "--gil", "--nonblocking", "--format", "raw"]
        command += ["--rate", str(SAMPLES_PER_SECOND), "-o", str(samples), "--pid", str(mount.pid)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as sampler:
            assert sampler.stdout
            sampler.stdout.readline()  # it has begun
            before = sum(daemon.cpu_times()[:2])
            harness.time_read(mount / "data.npy")
            on_the_cpu = sum(daemon.cpu_times()[:2]) - before
            sampler.send_signal(signal.SIGINT)
            sampler.communicate()
    held = sum(int(line.rpartition(" ")[2]) for line in samples.read_text().splitlines())
    return held / SAMPLES_PER_SECOND, on_the_cpu


def main() -> None:
    volume = harness.noisy_volume()
    with harness.scratch() as folder, distant_server.serving(folder) as url:
        for place, top, layouts in harness.near_and_far(folder, url):
            shares = []
            for layout in layouts:
                harness.create_zarr(folder / "a.zarr", volume.shape, layout).write(volume).result()
                source, samples = f"{top}/a.zarr", folder / "samples"
                turns = [seconds_in_one_read(source, samples) for _ in range(harness.ROUNDS)]
                held, on_the_cpu = map(sum, zip(*turns, strict=True))
                shares.append(held / on_the_cpu)
                print(f"{layout}: {shares[-1]:.2f}")
            title = f"share of a read's CPU time under the GIL, {place}"
            harness.verdict(f"{title}, mean", sum(shares) / len(shares), at_most=0.25)
            harness.verdict(f"{title}, worst layout", max(shares), at_most=0.25)
