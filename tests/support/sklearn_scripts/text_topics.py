"""Classify documents by their words, and list each topic's strongest word."""

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline

rng = np.random.default_rng(0)
words = {"food": ["bread", "soup"], "sport": ["goal", "team"], "travel": ["hotel", "train"]}
common = [f"word{number}" for number in range(12)]
topics = rng.choice(list(words), 400)
texts = [" ".join(rng.choice(words[topic] + common, 12)) for topic in topics]
train, test, y_train, y_test = train_test_split(texts, topics, random_state=0)

model = make_pipeline(
    TfidfVectorizer(ngram_range=(1, 2), min_df=2),
    LogisticRegression(C=5, l1_ratio=1, solver="saga", max_iter=500, random_state=0),
).fit(train, y_train)
strongest = model[0].get_feature_names_out()[model[1].coef_.argmax(axis=1)]
assert all(word in words[topic] for word, topic in zip(strongest, model.classes_, strict=True))
score = model.score(test, y_test)
