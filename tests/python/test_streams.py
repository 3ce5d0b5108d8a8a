"""Streams and graphs: fp8rt's own, PyTorch's and CuPy's."""

import gc
import pickle
import weakref

import numpy as np
import pytest

import fp8rt
import oracle
from frameworks import Own, only
from oracle import assert_holds, exact, relative_error, sample

STEPS = [sample(37, 1368, seed=step) * np.float32(size) for step, size in enumerate([1, 4, 0.5])]


class Layer:
    """A step that quantizes, multiplies and updates. A row-major b needs workspace on GPUs."""

    def __init__(self, kind):
        codes, scales = oracle.quantize(sample(1368, 50))
        self.b = fp8rt.from_codes(kind.put(codes), kind.put(scales), "e4m3fn")
        self.scalers = [fp8rt.Scaler.delayed(history=2, device=kind.device) for _ in range(2)]
        self(kind.put(STEPS[0]))
        for scaler in self.scalers:
            scaler.reset()
        self.scalers[1].save()  # waits for all of the above

    def __call__(self, x):
        y = fp8rt.matmul(self.scalers[0].quantize(x), self.b)
        self.scalers[1].observe(y)
        fp8rt.update(self.scalers)
        return y


def assert_replays_as_eager(kind, layer, replay):
    eager = Layer(kind)
    for x in STEPS:
        np.testing.assert_array_equal(replay(x), kind.get(eager(kind.put(x))))
        assert [each.save() for each in layer.scalers] == [each.save() for each in eager.scalers]
    assert layer.scalers[0].history.tolist() == [np.abs(x).max() for x in STEPS[:0:-1]]


def test_numpy_alone_can_use_any_device(device):
    x, w = sample(2, 9, 100), fp8rt.quantize(sample(50, 100), block="row")
    start, end = fp8rt.Event(device), fp8rt.Event(device)
    with fp8rt.Stream(device) as stream:
        start.record()
        a = fp8rt.quantize(fp8rt.Array.from_numpy(x, device))
        y = fp8rt.matmul(a, w.to(device).T)
        end.record(stream)
    end.wait()
    assert start.seconds_until(end) > 0
    assert relative_error(np.asarray(y), exact(a) @ exact(w).T) < Own(device).limit
    assert_holds(a.to("cpu"), oracle.quantize(x))


def test_views_and_copies_of_an_array(device):
    x = sample(6, 10)
    array = fp8rt.Array.from_numpy(x, device)
    array.T[2:5].upload(-x.T[2:5])
    x[:, 2:5] *= -1
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(array)).numpy(), x, strict=True)


@only("torch", "torch-gpu")
def test_an_array_is_exported_without_a_copy(kind):
    x = sample(6, 10, dtype="bfloat16")
    array = fp8rt.Array.from_numpy(np.zeros_like(x), kind.device)
    tensor = kind.torch.from_dlpack(array.T[1:])
    array.upload(x)
    del array
    np.testing.assert_array_equal(kind.get(tensor), x.T[1:], strict=True)


def test_our_graph_replays_a_training_step(device):
    kind, stream = Own(device), fp8rt.Stream(device)
    layer, x = Layer(kind), kind.put(STEPS[0])
    with fp8rt.Graph(stream) as graph:
        y = layer(x)
    gc.collect()

    def replay(values):
        x.upload(values)
        graph.launch()
        stream.synchronize()
        return y.numpy()

    assert_replays_as_eager(kind, layer, replay)


def test_a_graph_keeps_numpy_temporaries_alive():
    x = sample(64, 512)
    with fp8rt.Graph(fp8rt.Stream("cpu")) as graph:
        y = fp8rt.quantize(x.copy()).dequantize()
    litter = [np.zeros_like(x) for _ in range(4)]
    graph.launch()
    np.testing.assert_array_equal(y, fp8rt.quantize(x).dequantize())
    assert not np.any(litter)


def test_a_graph_keeps_what_a_stream_that_joined_it_uses():
    x, main, side = sample(64, 512), fp8rt.Stream("cpu"), fp8rt.Stream("cpu")
    copy, fork = x.copy(), fp8rt.Event("cpu")
    used = weakref.ref(copy)
    with fp8rt.Graph(main) as graph:
        fork.record().wait(side)
        with side:
            y = fp8rt.quantize(copy).dequantize()
        fp8rt.Event("cpu").record(side).wait()
    del copy
    assert used() is not None
    graph.launch()
    np.testing.assert_array_equal(y, fp8rt.quantize(x).dequantize())

    # The event outlives the recording, and neither holds it nor draws the stream back in.
    fork.wait(side)
    del graph
    assert used() is None
    assert not fp8rt._streams.recordings


@only("jax", "jax-gpu", "torch-gpu", "cupy-gpu")
def test_a_graph_refuses_arrays_that_run_on_another_stream(kind):
    x, scaler = kind.put(STEPS[0]), fp8rt.Scaler.delayed(device=kind.device)
    with fp8rt.Graph(fp8rt.Stream(kind.device)), pytest.raises(fp8rt.Error, match="not recording"):
        scaler.observe(x)
    assert scaler.pending == 0


def test_an_exception_abandons_a_recording(device):
    stream, x = fp8rt.Stream(device), fp8rt.Array.from_numpy(STEPS[0], device)
    graph = fp8rt.Graph(stream)
    with pytest.raises(fp8rt.Error, match="format"), graph:
        fp8rt.quantize(x, "e9m9")
    with pytest.raises(fp8rt.Error, match="no finished recording"):
        graph.launch()
    with stream:
        assert_holds(fp8rt.quantize(x), oracle.quantize(STEPS[0]))


@only("torch-gpu")
def test_torch_graph_replays_a_training_step(kind):
    layer, x, graph = Layer(kind), kind.put(STEPS[0]), kind.torch.cuda.CUDAGraph()
    with kind.torch.cuda.graph(graph):
        y = layer(x)

    def replay(values):
        x.copy_(kind.put(values))
        graph.replay()
        return kind.get(y)

    assert_replays_as_eager(kind, layer, replay)


@only("torch-gpu")
@pytest.mark.parametrize("transposed", [False, True])
def test_a_torch_graph_gives_up_a_scale_that_nobody_updates(kind, transposed):
    values = sample(2312, 1368)
    scaler, x = fp8rt.Scaler.delayed(history=1, device=kind.device), kind.put(values)
    scaler.quantize(x, transposed=transposed)
    fp8rt.update([scaler])
    graph = kind.torch.cuda.CUDAGraph()
    with kind.torch.cuda.graph(graph):
        outputs = scaler.quantize(x, transposed=transposed)
    q = outputs[0] if transposed else outputs

    for _ in range(2):
        kept, values = scaler.scale, 8 * values
        x *= 8
        for _ in range(1024):
            graph.replay()
        assert kind.get(q.arrays()[1]).item() == kept
        graph.replay()
        assert_holds(q, oracle.quantize(values))
        fp8rt.update([scaler])


@only("torch-gpu")
def test_torch_side_stream(kind):
    cuda, source = kind.torch.cuda, kind.put(STEPS[0])
    x = kind.torch.zeros_like(source)
    fp8rt.quantize(x)
    cuda.synchronize()
    with cuda.stream(cuda.Stream()):
        # Work on any other stream would run during the sleep, and see zeros.
        cuda._sleep(200_000_000)
        x.copy_(source)
        assert_holds(fp8rt.quantize(x), oracle.quantize(STEPS[0]))


@only("torch-gpu")
def test_torch_memory_outlives_work_on_another_stream(kind):
    cuda, x = kind.torch.cuda, kind.put(STEPS[0])
    q, other = fp8rt.quantize(x), -x
    expected = kind.get(q.dequantize())
    out = kind.torch.empty_like(x)
    with cuda.stream(cuda.Stream()):
        cuda._sleep(200_000_000)
        q.dequantize(out=out)
    del q
    # Without care, one of these would get the freed memory and overwrite it during the sleep.
    litter = [fp8rt.quantize(other) for _ in range(8)]
    cuda.synchronize()
    np.testing.assert_array_equal(kind.get(out), expected)
    del litter


@only("cupy-gpu")
def test_cupy_side_stream_and_graph(kind):
    cupy, x = kind.cupy, kind.put(STEPS[0])
    a = fp8rt.quantize(x)
    b = fp8rt.quantize(kind.put(sample(1368, 50)))
    expected = kind.get(fp8rt.matmul(a, b))
    out = kind.put(np.zeros_like(expected))
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        fp8rt.matmul(a, b, out=out)
        graph = stream.end_capture()
        cupy.cuda.Device().synchronize()
        assert not kind.get(out).any()
        graph.launch(stream)
        stream.synchronize()
    np.testing.assert_array_equal(kind.get(out), expected)
