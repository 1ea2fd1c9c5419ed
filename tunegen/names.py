"""The one spelling under which a typed name is compared."""


def canonical_name(typed: object) -> str:
    """`MM` names `mm`, and `nvfp4-gemv` names `nvfp4_gemv`. For ops, families, fields, knobs, suites and samplers."""
    return str(typed).strip().lower().replace("-", "_")
