"""Train a stack of FP8 MLPs in JAX, with delayed scaling.

python examples/jax_training.py
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import te_rtc.jax as tej

WIDTH, HIDDEN, DEPTH, BATCH = 32, 128, 2, 128
RECIPE = tej.DelayedScaling(amax_history_len=16)


def loss_of(weights: Any, state: Any, x: jax.Array, target: jax.Array) -> jax.Array:
    def block(x: jax.Array, layer: Any) -> tuple[jax.Array, None]:
        weights, state = layer
        return x + tej.mlp(x, weights, activation="gelu", recipe=RECIPE, state=state), None

    y, _ = jax.lax.scan(block, x.astype(jnp.bfloat16), (weights, state))
    return jnp.mean((y - target) ** 2)


@jax.jit
def step(weights: Any, state: Any, x: jax.Array) -> tuple[Any, Any, jax.Array]:
    # The state's gradient holds this step's amaxes. It is for update_state, not the optimizer.
    loss, (grads, amaxes) = jax.value_and_grad(loss_of, (0, 1))(weights, state, x, jnp.sin(x))
    weights = jax.tree.map(lambda weight, grad: weight - grad, weights, grads)
    return weights, tej.update_state(RECIPE, state, amaxes), loss


def train(steps: int = 100) -> list[float]:
    """Learns the sine, and gives each step's loss."""
    normal = np.random.default_rng(0).standard_normal
    weights = (
        normal((DEPTH, WIDTH, HIDDEN), "float32") * WIDTH**-0.5,
        normal((DEPTH, HIDDEN, WIDTH), "float32") * HIDDEN**-0.5,
    )
    state = tej.init_state(RECIPE, weights)
    losses = []
    for _ in range(steps):
        weights, state, loss = step(weights, state, normal((BATCH, WIDTH), "float32"))
        losses.append(loss)
    return [float(loss) for loss in losses]


if __name__ == "__main__":
    losses = train()
    print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}")
