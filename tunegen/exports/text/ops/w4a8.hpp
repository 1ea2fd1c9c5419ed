{% set bits = 4 %}
{% include "ops/parts/packing.hpp" %}
