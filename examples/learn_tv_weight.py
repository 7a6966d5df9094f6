"""Learn the weight of a total-variation denoiser by gradient descent through it. Saves learn_tv_weight.png."""

import matplotlib.pyplot as plt
import torch

from proxkit.torch import denoise_tv

torch.manual_seed(0)
torch.set_num_threads(1)  # The tensors are too small to gain from threads.


def sample_images(count, size=32):
    """Return images of three random disks each, with and without noise."""
    grid, centers = torch.linspace(0, 1, size), torch.rand(2, count, 3, 1, 1)
    distances = torch.hypot(grid[:, None] - centers[0], grid - centers[1])
    clean = ((distances < 0.3) * torch.rand(count, 3, 1, 1)).sum(dim=1)
    return clean + 0.2 * torch.randn_like(clean), clean


def compute_error(noisy, clean, weight):
    return (denoise_tv(noisy, weight, batch_dims=1, tol=1e-5) - clean).square().mean()


noisy, clean = sample_images(2)
log_weight = torch.tensor(0.02).log().requires_grad_()
optimizer = torch.optim.SGD([log_weight], lr=0.3)
weights, errors = [], []
for _ in range(15):
    optimizer.zero_grad()
    error = compute_error(noisy, clean, log_weight.exp())
    weights.append(log_weight.exp().item())
    errors.append(error.item())
    error.log().backward()
    optimizer.step()

grid = torch.logspace(-1.8, -0.3, 16)
grid_errors = torch.stack([compute_error(noisy, clean, weight) for weight in grid])
test_noisy, test_clean = (images[0] for images in sample_images(1))
denoised = denoise_tv(test_noisy, weights[-1])
print(f"Learned weight {weights[-1]:.2f}; grid search gives {grid[grid_errors.argmin()]:.2f}")
print(f"Test error {(test_noisy - test_clean).std():.2f} before, {(denoised - test_clean).std():.2f} after")

figure, axes = plt.subplots(1, 3, figsize=(10, 3.2), layout="constrained", width_ratios=[1.5, 1, 1])
axes[0].plot(grid.numpy(), grid_errors.numpy(), color="0.7", label="grid search")
axes[0].plot(weights, errors, "o", markersize=4, label="gradient descent")
axes[0].set(title="Training error", xlabel="weight", ylabel="mean squared error")
axes[0].legend()
for panel, image, title in zip(axes[1:], [test_noisy, denoised], ["Test image", "Denoised"], strict=True):
    panel.imshow(image.numpy(), cmap="gray", vmin=-0.2, vmax=test_clean.max().item() + 0.2)
    panel.set(title=title, xticks=[], yticks=[])
figure.savefig("learn_tv_weight.png", dpi=100)
