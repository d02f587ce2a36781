"""Our networks and schedule against PyTorch's. Needs the `bench` extra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

import ascjax
from ascjax.models.resnext import Trunk
from ascjax.training import transfer
from ascjax.training.optimizers import one_cycle
from tests.support import assert_close, tiny

torch = pytest.importorskip("torch")
torch_models = pytest.importorskip("tools.torch_models")


@pytest.mark.parametrize(
    "config",
    [
        tiny("fusion", model__widths=(4, 6), model__dropout=0),
        tiny("resnext", model__widths=(8, 16), model__depths=(2, 1), model__dropout=0),
        tiny("texture", model__widths=(4, 6), model__head=(), model__dropout=0),
    ],
    ids=lambda config: config.name,
)
def test_logits_gradients_and_running_statistics(config, float64):
    rng, network = np.random.default_rng(0), config.network(3)
    variables = jax.tree.map(lambda x: rng.normal(size=x.shape), network.shapes())
    audio = rng.normal(size=(4, 1920))
    views = network.views_of(audio)

    def loss(params):
        (logits, _), state = network.apply(
            {**variables, "params": params}, views, jax.random.key(0)
        )
        return jnp.sin(logits).sum(), (logits, state)

    grads, (logits, state) = jax.jit(jax.grad(loss, has_aux=True))(variables["params"])
    peer = torch_models.build(config, 3).double()
    peer.load_state_dict(torch_models.to_torch(peer, variables))
    images = (torch.tensor(np.moveaxis(x, 3, 1).copy()) for x in vars(views).values() if x.ndim > 2)
    expected = peer(torch.tensor(audio), *images)
    expected.sin().sum().backward()
    assert_close(logits, expected.detach().numpy(), 1e-8)
    ours = torch_models.to_torch(peer, {"params": grads, **state})
    for name, parameter in peer.named_parameters():
        assert_close(ours[name], parameter.grad.numpy(), 1e-7)
    for name, buffer in peer.named_buffers():
        if "running" in name:
            assert_close(ours[name], buffer.numpy(), 1e-8)


@pytest.mark.parametrize("name", ["compact", "pretrained"])
def test_the_ensembles_logits_from_audio(name):
    from tools.torch_views import ensemble_inputs

    config, rng = ascjax.recipe(name), np.random.default_rng(0)
    network = config.network(3)
    variables = jax.tree.map(
        lambda x: rng.normal(0, np.prod(x.shape[:-1]) ** -0.5, x.shape).astype("f"),
        network.shapes(),
    )
    audio = rng.normal(0, 0.01, (2, network.samples)).astype("f")
    audio *= 1 + np.sin(np.arange(network.samples, dtype="f") / 900) ** 2
    ours = jax.jit(lambda x: network.apply(variables, network.views_of(x))[0][0])(audio)
    peer, samples = torch_models.build(config, 3), torch.tensor(audio)
    peer.load_state_dict(torch_models.to_torch(peer, variables))
    assert_close(ours, peer(samples, *ensemble_inputs(config)(samples)).detach().numpy(), 1e-3)


def test_one_cycle():
    sgd = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1.0, momentum=0.9)
    schedule = torch.optim.lr_scheduler.OneCycleLR(sgd, 1.0, total_steps=45)
    for step in range(45):
        expected = sgd.param_groups[0]["lr"], sgd.param_groups[0]["momentum"]
        np.testing.assert_allclose(one_cycle(step, 45, 0.3), expected, atol=1e-6)
        sgd.step()
        schedule.step()


@pytest.mark.usefixtures("real_data")  # like the other tests that need more than the checkout
def test_timm_weights_give_pytorchs_logits(tmp_path):
    from safetensors.torch import load_file

    config = ascjax.recipe("resnext_imagenet")
    try:
        path = transfer.download(config.train.init_from.removeprefix("hf:"), None)
    except ascjax.UserError as error:
        pytest.skip(str(error))
    weights, peer = load_file(path), torch_models.trunk(config, 3).eval()
    head, bias = weights.pop("fc.weight").numpy(), weights.pop("fc.bias").numpy()
    peer.load_state_dict(weights)
    image = np.random.default_rng(0).normal(size=(1, 64, 75, 3)).astype(np.float32)
    expected = peer(torch.tensor(image).permute(0, 3, 1, 2)).detach().numpy()

    network = config.network(3)
    fresh = jax.tree.map(lambda x: np.zeros(x.shape, "f"), network.shapes())
    ours = transfer.transplant(
        network, fresh, "abc", donor := transfer.load_donor(str(path), tmp_path)
    )
    stem = ours["params"]["trunk"]["conv1"]["kernel"]
    assert_close(stem[:, :, 1], weights["conv1.weight"].sum(1).permute(1, 2, 0).numpy() / 2, 1e-6)

    fresh["params"]["trunk"]["conv1"]["kernel"] = np.zeros((7, 7, 3, 64), "f")
    ours = unflatten_dict(network.module.import_weights(donor.foreign, flatten_dict(fresh)))
    trunk = Trunk(config.model.widths, config.model.depths, 32)
    variables = {name: ours[name]["trunk"] for name in fresh}
    latent = jax.jit(lambda variables: trunk.apply(variables, image, False))(variables)
    np.testing.assert_allclose(latent @ head.T + bias, expected @ head.T + bias, atol=1e-3)
