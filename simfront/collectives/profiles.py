"""The profiles, by name."""

from simfront.collectives.connected import ConnectedProfile, WireProtocol
from simfront.collectives.simai import SimaiProfile
from simfront.collectives.traffic import Profile

_US = 1e-6

IDEAL = ConnectedProfile(
    name="ideal",
    summary="rail-aligned rings and direct all-to-all at full line rate, over all shortest paths; link latency only",
    always_spray=True,
)

# The constants are those of NCCL 2.30's tuning model (src/graph/tuning.cc and topo.h). It counts an NVLink at about
# 80% of its nominal rate and a 400 Gb/s NIC as 48 GB/s, and runs two channels for each one that its search finds.
NCCL = ConnectedProfile(
    name="nccl",
    summary=(
        "rail-aligned rings and direct all-to-all in the fastest of NCCL's protocols, with NVLink at 80% and the "
        "network at 96% of line rate; no tree or NVLS, which real NCCL can be faster with"
    ),
    protocols=(
        WireProtocol("LL", 1 / 2, 6.6 * _US, 0.6 * _US, 1.0 * _US, 2.7 * _US, 5.0 * _US),
        WireProtocol("LL128", 0.92, 14.0 * _US, 1.9 * _US, 1.9 * _US, 4.0 * _US, 8.5 * _US, rings_only=True),
        WireProtocol("Simple", 1.0, 8.4 * _US, 3.4 * _US, 3.4 * _US, 14.0 * _US, 14.0 * _US),
    ),
    nvlink_efficiency=0.8,
    network_efficiency=0.96,
    connections=2,
    all_keep_to_rail=True,
)

PROFILES: dict[str, Profile] = {profile.name: profile for profile in (NCCL, SimaiProfile(), IDEAL)}
