{% set bits = 8 %}
{% include "ops/parts/packing.hpp" %}
