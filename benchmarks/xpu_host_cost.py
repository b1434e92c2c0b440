"""The host's time per call on a simulated Arc B580. Needs the files that `make test-xpu` builds."""

import sys
import tempfile

from .common import ROOT

WARM_CALL = """
import ctypes, statistics, time
torch.set_grad_enabled(False)
def make_empty(*shape, dtype=torch.float32): return torch.empty(shape, dtype=dtype, device="xpu")
sizes = row_count, depth, channel_count = 64, 768, 768
x, w = make_empty(row_count, depth, dtype=torch.uint8), make_empty(channel_count, depth, dtype=torch.int8)
arguments = x, 0.1, 3, qx.prepack(w), make_empty(channel_count), None, make_empty(channel_count)
arguments += 1.0, 0, torch.float32, "none", [], ""
op, call_count, ours, bare = torch.ops.qlinear_xpu.qlinear_pointwise.default, 200, [], []
for _ in range(21):
    start = time.perf_counter()
    for _ in range(call_count): op(*arguments)
    ours.append((time.perf_counter() - start) / call_count)
    bare.append(xpu.fake_device.time_direct_matmul(*map(ctypes.c_int64, sizes), call_count))
ours, bare = statistics.median(ours), statistics.median(bare)
print(f"warm call from Python {ours * 1e6:.1f} µs, ready primitive from C++ {bare * 1e6:.1f} µs: {ours / bare:.2f}x")
"""

NEW_ROW_COUNTS = """
layer, times = qx.QLinear.from_float(torch.nn.Linear(1024, 1024)).to("xpu").requires_grad_(False), []
for row_count in range(1, 2000, 10):
    x = make_empty(row_count, 1024, dtype=torch.float16)
    start = time.perf_counter()
    layer(x)
    times.append(time.perf_counter() - start)
median, slow_count = statistics.median(times), sum(seconds > 0.02 for seconds in times)
print(f"first call with a new row count: median {median * 1e6:.0f} µs; {slow_count} of {len(times)} took over 20 ms")
"""


def run():
    sys.path.append(str(ROOT / "tests"))
    from support import xpu

    with tempfile.TemporaryDirectory() as directory:
        print(xpu.run_program("b580", WARM_CALL + NEW_ROW_COUNTS, directory))
