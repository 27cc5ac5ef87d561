"""Choose a number of clusters by the silhouette, and flag unlikely rows."""

import numpy as np
from sklearn.cluster import KMeans
from sklearn.datasets import load_wine
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score, silhouette_score
from sklearn.preprocessing import scale

X, y = load_wine(return_X_y=True)
X = scale(X)
pca = PCA(3, svd_solver="randomized", random_state=0).fit(X)
assert pca.score_samples(np.vstack([X, 5 * X[0]])).argmin() == len(X)
assert np.allclose(pca.get_covariance() @ pca.get_precision(), np.eye(13))
Z = pca.transform(X)
fits = [KMeans(k, n_init=5, algorithm="elkan", random_state=0).fit(Z) for k in (2, 3, 4)]
best = max(fits, key=lambda model: silhouette_score(Z, model.labels_))
score = adjusted_rand_score(y, best.labels_)
