"""The graph crosses a block's boundary, or autograd is called in another way than one `backward`."""

import torch
from scenario_runner import ROWS, WIDTH, Block, compute_loss, create_block_around, exact, function, one_rank_group
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

# ---- the block's boundary


@exact
def test_no_input_needs_a_gradient(runner):
    model = runner.wrap(Block())
    runner.repeat(lambda: runner.backward(model(runner.input(grad=False))))


@exact
def test_nested_input_shared_by_two_blocks(runner):
    def step():
        extra = {"memory": runner.input().sigmoid()}
        runner.backward(second(first(runner.input(), extra=extra), extra=extra))

    first, second = (runner.wrap(Block(lambda s, x, extra: s.b((s.a(x) * extra["memory"]).tanh()))) for _ in range(2))
    runner.repeat(step)


@exact
def test_nested_unused_constant_and_side_outputs(runner):
    def body(s, x):
        s.side = s.a(x).sigmoid().mean()
        return {"used": [s.a(x).tanh()]}, s.b(x).tanh(), torch.ones(2)

    def step():
        nested, _, constant = model(runner.input())
        runner.backward(nested["used"][0] + block.side)
        runner.record_values(constant.requires_grad)

    model = runner.wrap(block := Block(body))
    runner.repeat(step)


@exact
def test_shared_parameter_hook_fires_once(runner):
    model = runner.wrap(block := Block())
    block.a.weight.register_post_accumulate_grad_hook(lambda p: runner.record_values(p.grad))
    runner.repeat(lambda: runner.backward(model(model(runner.input()))))


@exact(cpu_only=True)
def test_ddp_with_a_shared_block(runner):
    def skip_all_reduce(state, bucket):  # the fake group's all-reduce returns no tensor
        done = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done

    model = runner.wrap(Block())
    with one_rank_group():
        ddp = nn.parallel.DistributedDataParallel(nn.Sequential(model, model))
        ddp.register_comm_hook(None, skip_all_reduce)
        runner.repeat(lambda: runner.backward(ddp(runner.input())))


# ---- other ways of calling autograd


@exact
def test_gradient_penalty(runner):
    model = runner.wrap(create_block_around(torch.tanh))
    runner.repeat(lambda: runner.backward(*torch.autograd.grad(model(x := runner.input()).sum(), x, create_graph=True)))


@exact
def test_retained_graph_and_split_backward(runner):
    def step():
        y = model(x := runner.input())
        runner.backward(y, inputs=[x], retain_graph=True)
        runner.backward(y, inputs=[block.b.weight], retain_graph=True)
        runner.backward(y)

    model = runner.wrap(block := create_block_around(torch.tanh))
    runner.repeat(step)


@exact
def test_interleaved_graphs(runner):
    def step():
        with torch.inference_mode():
            model(runner.input(grad=False))
        outputs = [model(runner.input(n * ROWS // 2, WIDTH)) for n in (3, 5, 3, 2)]
        del outputs[1]
        for output in outputs:
            runner.backward(output)

    model = runner.wrap(Block())
    runner.repeat(step)


@exact(cases={"create_graph": True, "retain_graph": False})
def test_grad_inside_the_forward(runner, create):
    def body(s, x):
        energy = s.b(s.a(x).sin()).tanh()
        (force,) = torch.autograd.grad(energy.sum(), x, create_graph=create, retain_graph=True)
        return (force * energy).sin()

    runner.train(Block(body))


@exact
def test_forward_mode(runner):
    def step():
        with forward_ad.dual_level():
            y, tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(runner.input(), runner.input(grad=False))))
        runner.backward(y + tangent)

    model = runner.wrap(create_block_around(torch.tanh))
    runner.repeat(step)


@exact(cpu_only=True)
def test_per_sample_gradients(runner):
    model = runner.wrap(Block())
    weights = {name: p.detach() for name, p in model.named_parameters()}
    one = torch.func.grad(lambda weights, x: compute_loss(torch.func.functional_call(model, weights, (x,))))
    runner.repeat(
        lambda: runner.record_values(*torch.func.vmap(one, (None, 0))(weights, runner.input(2, ROWS, WIDTH)).values())
    )


@exact(cpu_only=True)
def test_vmap_outside_and_inside(runner):
    outer, inner = torch.func.vmap(runner.wrap(Block())), runner.wrap(create_block_around(torch.func.vmap(torch.tanh)))
    runner.repeat(lambda: runner.backward(inner(outer(runner.input(2, ROWS, WIDTH)))))


@exact(cpu_only=True)
def test_func_grad_inside_the_forward(runner):
    runner.train(create_block_around(torch.func.grad(lambda h: h.sin().sum())))


@exact
def test_saved_tensors_read_twice(runner):
    def forward(ctx, p, q):
        ctx.save_for_backward(p, q)
        return p * q

    product = function(forward, lambda ctx, grad: (grad * ctx.saved_tensors[1], grad * ctx.saved_tensors[0]))
    runner.train(Block(lambda s, x: product(s.a(x), s.b(x))))


REENTRANT = {"reentrant": True, "non_reentrant": False}
CUDA_ONLY_CHECKPOINT = torch.__version__ < "2.6"  # it cannot restore the simulated device's random state


@exact(cases=REENTRANT, cpu_only=CUDA_ONLY_CHECKPOINT)
def test_torch_checkpoint_inside(runner, reentrant):
    inner = create_block_around(nn.Dropout(0.5))
    runner.train(create_block_around(lambda h: checkpoint(inner, h, use_reentrant=reentrant), inner=inner))


@exact(cases=REENTRANT, cpu_only=CUDA_ONLY_CHECKPOINT)
def test_torch_checkpoint_outside(runner, reentrant):
    model = runner.wrap(create_block_around(nn.Dropout(0.5)))
    runner.repeat(
        lambda: runner.backward(checkpoint(lambda x: model(x.sin()).sin(), runner.input(), use_reentrant=reentrant))
    )


@exact
def test_a_returned_tensor_is_replayed_from_after_its_own_node_has_run(runner):
    def body(s, x):
        h = s.a(x)
        return torch.where(h > 0, h, x), h.sin(), h

    model = runner.wrap(Block(body))
    runner.repeat(lambda: runner.backward(sum(model(runner.input()))))
