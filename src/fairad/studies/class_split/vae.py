"""A variational autoencoder (Kingma and Welling, 2014), trained from scratch in each round."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fairad.runtime import progress
from fairad_schemas.arrays import Array, Floats, Ints
from fairad_schemas.errors import RunError
from fairad_schemas.settings import VaeSettings
from fairad_stats.rng import StableGenerator

_INFERENCE_BATCH_SIZE = 4096


def compute_latent_means(
    pixels: Array, train_indices: Ints, settings: VaeSettings, seed: int, device: torch.device
) -> Floats:
    """Train a VAE on the rows `train_indices` of the uint8 `pixels`, and return the latent means of all rows."""
    layer_sizes = (pixels.shape[1], settings.width, settings.width // 2)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        encoder = _build_mlp(*layer_sizes, 2 * settings.latent).to(device)
        decoder = _build_mlp(settings.latent, *layer_sizes[::-1]).to(device)
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], settings.learning_rate, fused=True)
    rng = StableGenerator(seed)

    def load_batch(indices: Ints | slice) -> Tensor:
        return torch.tensor(pixels[indices], device=device) / 255

    for _ in progress.track_progress(range(settings.steps), "Training the VAE", settings.steps):
        batch = load_batch(train_indices[rng.integers(len(train_indices), settings.batch_size)])
        mean, log_variance = encoder(batch).chunk(2, dim=1)
        noise = torch.from_numpy(rng.standard_normal(mean.shape, np.float32)).to(device)
        logits = decoder(mean + noise * (log_variance / 2).exp())
        kl_divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        reconstruction_loss = functional.binary_cross_entropy_with_logits(logits, batch, reduction="sum")
        loss = (reconstruction_loss + kl_divergence) / len(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    with torch.inference_mode():
        encoder_outputs = [
            encoder(load_batch(slice(start, start + _INFERENCE_BATCH_SIZE)))
            for start in range(0, len(pixels), _INFERENCE_BATCH_SIZE)
        ]
        means: Floats = torch.cat(encoder_outputs)[:, : settings.latent].contiguous().cpu().numpy()
    if not np.isfinite(means).all():
        raise RunError(f"VAE training diverged at vae.learning_rate={settings.learning_rate:g}; lower it with --set.")
    return means


def _build_mlp(input_size: int, first_hidden_size: int, second_hidden_size: int, output_size: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(input_size, first_hidden_size),
        nn.ReLU(),
        nn.Linear(first_hidden_size, second_hidden_size),
        nn.ReLU(),
        nn.Linear(second_hidden_size, output_size),
    )
