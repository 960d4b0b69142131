"""The keys of a saved report. They are part of the format, so renaming a record's attribute must not change them."""

from __future__ import annotations

from onnxdbg.base import records


def _keys(same: str, **renamed: str) -> dict[str, str]:
    """Key -> attribute. After renaming an attribute, move its key out of `same`: `_keys("...", old="new")`."""
    return {key: key for key in same.split()} | renamed


SAVED_NAMES: dict[type, dict[str, str]] = {
    records.Result: _keys(
        """status target reference coverage findings steps outputs notes log sites final_error _inputs _graph
        _converted_graph _unexplained _model_name _traced _out_of_time _outputs_warning"""
    ),
    records.TargetInfo: _keys("name version precision"),
    records.Step: _keys(
        """node op_type verdict reason outputs placement lowered inputs attributes iteration replaced_by source
        _ran _fallback _operands"""
    ),
    records.Tensor: _keys(
        """name expected_dtype actual_dtype expected_shape actual_shape error own_error run statistics _expected
        _actual _difference _limit"""
    ),
    records.Finding: _keys(
        "nodes op_types kind tensor message sample iteration replaced_by source cause _doubtful _repeat_key _case"
    ),
    records.Case: _keys("model inputs expected code versions limit timeout converted"),
    records.Site: _keys("nodes op_types tensor replaced_by cost remaining snr_db clipped"),
    records.Difference: _keys("l2 peak unequal nonfinite"),
    records.Limit: _keys("l2 peak masks"),
    records.Statistics: _keys("min max mean nan infinite masked"),
    records.SourceLine: _keys("module file line code"),
    records.Cause: _keys("stage names file line _evidence"),
}

NEVER_SAVED: dict[type, set[str]] = {
    records.Case: {"python"},  # it leads to running code
    records.Finding: {"_write_case"},  # and so does this
    records.Result: {"_reads", "_mixer", "_sample_outputs"},  # of use only during the run
}
