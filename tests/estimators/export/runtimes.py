"""Running exported models as the manual says to, and comparing them with the models themselves."""

import json

import numpy as np
import pyarrow as pa
import pytest

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
treelite = pytest.importorskip("treelite")


def session(exported):
    onnx.checker.check_model(exported, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(exported.SerializeToString(), options)


def microseconds(column):
    return column.to_numpy().astype("datetime64[us]").view(np.int64)


def vector(column, kind):
    if pa.types.is_temporal(column.type):
        return microseconds(column)
    if kind == "tensor(string)":
        return np.array([text or "" for text in column.to_pylist()], object)
    return column.to_numpy().astype({"tensor(double)": np.float64, "tensor(int64)": np.int64}[kind])


def run_onnx(exported, rows):
    running = session(exported)
    if isinstance(rows, pa.Table):
        feed = {own.name: vector(rows[own.name], own.type) for own in running.get_inputs()}
    else:
        feed = {"X": rows if rows.dtype == object else rows.astype(np.float64)}
    names = [own.name for own in running.get_outputs()]
    return dict(zip(names, running.run(None, feed), strict=True))


def run_treelite(exported, rows, margin=False):
    exported = treelite.Model.deserialize_bytes(exported.serialize_bytes())
    if isinstance(rows, pa.Table):
        attributes = json.loads(exported.get_header_accessor().get_field("attributes"))
        columns, levels = [], attributes["levels"]
        for name in attributes["feature_names"]:
            if name in levels:
                codes = {level: code for code, level in enumerate(levels[name])}
                texts = rows[name].to_pylist()
                columns.append([np.nan if t is None else codes.get(t, -1) for t in texts])
            elif pa.types.is_temporal(rows[name].type):
                times = rows[name].to_numpy().astype("datetime64[us]")
                columns.append((times - np.datetime64(0, "us")) / np.timedelta64(1, "D"))
            else:
                columns.append(rows[name].to_numpy())
        rows = np.array(columns, np.float64).T
    return treelite.gtil.predict(exported, rows, nthread=1, pred_margin=margin)[:, 0]


def assert_close(found, expected):
    """The exports compute in float64, so they differ by the rounding of the model's own type."""
    assert found.shape == expected.shape
    assert np.isfinite(expected).all()
    share = {"float32": 1e-5, "float64": 1e-12}[expected.dtype.name]
    np.testing.assert_allclose(found, expected, rtol=0, atol=share * abs(expected).max(initial=0))


def check_onnx(model, rows):
    found = run_onnx(model.to_onnx(), rows)
    if hasattr(model, "predict_proba"):
        expected = {"label": model.predict(rows), "probabilities": model.predict_proba(rows)}
    elif hasattr(model, "cluster_centers_"):
        expected = {"label": model.predict(rows), "distances": model.transform(rows)}
    elif hasattr(model, "components_"):
        expected = {"components": model.transform(rows)}
    else:
        expected = {"prediction": model.predict(rows)}
    assert list(found) == list(expected)
    for name, values in expected.items():
        if name == "label":
            labels = values.tolist() if values.dtype.kind in "biuf" else [*map(str, values)]
            assert found[name].tolist() == labels
        else:
            assert_close(found[name], values)


def check_treelite(model, rows):
    found = run_treelite(model.to_treelite(), rows)
    if not hasattr(model, "predict_proba"):
        expected = model.predict(rows)[:, None]
    elif hasattr(model, "decision_function") and len(model.classes_) == 2:
        expected = model.predict_proba(rows)[:, 1:]
    elif hasattr(model, "decision_function"):
        # Treelite's softmax rounds to float32 in any model, so the scores carry the exact check.
        assert_close(run_treelite(model.to_treelite(), rows, True), model.decision_function(rows))
        expected = model.predict_proba(rows).astype(np.float32)
    else:
        expected = model.predict_proba(rows)
    assert_close(found, expected)


def check(model, rows):
    check_onnx(model, rows)
    if hasattr(model, "to_treelite"):
        check_treelite(model, rows)
