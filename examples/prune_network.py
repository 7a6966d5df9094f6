"""Prune the input pixels and the hidden units of a digit classifier with group penalties. Saves prune_network.png."""

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import proxkit as pk
from proxkit.torch import ProxAdam

torch.manual_seed(0)
torch.set_num_threads(1)  # The tensors are too small to gain from threads.
X, y = load_digits(return_X_y=True)
X_train, X_test, y_train, y_test = map(torch.tensor, train_test_split(X.astype("float32") / 16, y, random_state=0))

hidden, output = torch.nn.Linear(64, 64), torch.nn.Linear(64, 10)
model = torch.nn.Sequential(hidden, torch.nn.ReLU(), output)
# A column of a weight matrix holds the outgoing weights of one pixel or of one hidden unit.
groups = [
    {"params": [hidden.weight], "penalty": pk.L21(axis=0, weight=0.003)},
    {"params": [output.weight], "penalty": pk.L21(axis=0, weight=0.006)},
    {"params": [hidden.bias, output.bias]},
]
optimizer = ProxAdam(groups, lr=0.03, betas=(0.9, 0.99))
history = []
for _ in range(300):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(X_train), y_train).backward()
    optimizer.step()
    accuracy = (model(X_test).argmax(dim=1) == y_test).float().mean().item()
    history.append([accuracy, *(layer.weight.any(dim=0).float().mean().item() for layer in (hidden, output))])

is_pixel_used, is_unit_used = hidden.weight.any(dim=0), output.weight.any(dim=0)
print(f"Test accuracy {accuracy:.0%} with {is_pixel_used.sum()} of 64 pixels and {is_unit_used.sum()} of 64 units")

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained", width_ratios=[1.6, 1])
left.plot(history, label=["test accuracy", "pixels in use", "hidden units in use"])
left.set(title="Training with ProxAdam", xlabel="step", ylabel="fraction", ylim=(0, 1.02))
left.legend()
norms = hidden.weight.detach().norm(dim=0).masked_fill(~is_pixel_used, torch.nan)
figure.colorbar(right.imshow(norms.reshape(8, 8).numpy(), vmin=0), label="norm of the outgoing weights")
right.set(title="Pixels (white: pruned)", xticks=[], yticks=[])
figure.savefig("prune_network.png", dpi=100)
