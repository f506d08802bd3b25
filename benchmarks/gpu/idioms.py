"""The most common lines of GPU code, in a script: its classes and globals reach the worker by value."""

import tempfile
from pathlib import Path

import torch
from torch import nn

from benchmarks.gpu.job import Job
from benchmarks.parity.models import WIDTH, Base, Case
from benchmarks.parity.runner import run_case
from lightning_devguard import rehearsal

DEVICE = "cuda" if torch.cuda.is_available() else rehearsal()["strategy"].root_device.type
DEVICE_OBJECT = torch.device(DEVICE)


class NamesTheDevice(Base):
    def make_neck(self):
        return nn.Linear(WIDTH, WIDTH).to(DEVICE)

    def forward(self, x):
        return super().forward(x.to(DEVICE)) + torch.ones(1, device=DEVICE)


class HoldsTheDevice(Base):
    def make_neck(self):
        return nn.Linear(WIDTH, WIDTH).to(DEVICE_OBJECT)

    def forward(self, x):
        return super().forward(x.to(DEVICE_OBJECT))


class EntersAutocast(Base):
    def forward(self, x):
        with torch.autocast("cuda"):
            return super().forward(x).float()


class UnderAutocast(Base):
    @torch.autocast("cuda", dtype=torch.bfloat16)
    def forward(self, x):
        return super().forward(x).float()


IDIOMS = {
    "device name": NamesTheDevice,
    "device object": HoldsTheDevice,
    "autocast": EntersAutocast,
    "autocast decorator": UnderAutocast,
}


def main():
    job = Job()
    options = job.prepare()
    for row, model_class in IDIOMS.items():
        with job.attempt(row), tempfile.TemporaryDirectory() as folder:
            guard = run_case(Case(model_class), "cnn", Path(folder), **options)
            (report,) = guard.reports
            met = report.verdict == "pass" and all(finding.severity == "note" for finding in guard.findings)
            if model_class is NamesTheDevice:
                met = met and any("DEVICE" in finding.message for finding in guard.findings)
            text = ", ".join([report.verdict, *(f"{one.severity} {one.kind}" for one in report.findings)])
            job.report(row, met, text, detail="\n".join(map(str, guard.findings)))


if __name__ == "__main__":
    main()
