"""Select the predictors of diabetes progression with a cross-validated lasso, and save the path plot.

The data (Efron, Hastie, Johnstone and Tibshirani, 2004) ship with scikit-learn.
"""

import dataclasses
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

import proxkit as pk

data = load_diabetes(scaled=False)
X_train, X_test, y_train, y_test = train_test_split(data.data, data.target, random_state=0)
model = pk.LassoCV(rule="1se", standardize=True).fit(X_train, y_train)

print(f"Lasso on {len(X_train)} patients: alpha = {model.alpha_:.3g} by the one-standard-error rule\n")
print(f"{'feature':<10}{'coefficient':>12}{'selection frequency':>22}")
for j in model.selected_:
    print(f"{data.feature_names[j]:<10}{model.coef_[j]:>12.4g}{model.selection_frequency_[j]:>22.0%}")
print(f"{'intercept':<10}{model.intercept_:>12.4g}\n")
print(f"Certified gap: {model.dual_gap_:.1e} (optimization error, not statistical error)")
print(f"R2 on {len(X_test)} held-out patients: {model.score(X_test, y_test):.2f}")

figure, (left, right) = plt.subplots(1, 2, figsize=(12, 4.2), layout="constrained")
path = pk.fit_path(pk.Lasso(standardize=True), X_train, y_train, model.alphas_)
dataclasses.replace(path, feature_names=data.feature_names).plot(left)
model.plot(right)
output_path = Path(sys.argv[1] if len(sys.argv) > 1 else "build/demo.png")
output_path.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(output_path, dpi=100)
print(f"Saved the path and the cross-validation curve to {output_path}")
