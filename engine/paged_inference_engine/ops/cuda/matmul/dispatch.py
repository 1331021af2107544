"""The linear operation: it finds the fastest way to multiply by each of a layer's matrices, and takes it."""

from collections.abc import Sequence

from torch import Tensor

from ....spec.activation import Activation, halves
from ...records import Linear, Norm
from ..pointwise import normalize
from ..tuning import fastest
from . import tilings
from .cublas import multiply_fp8_by_block
from .epilogue import Epilogue, finish, result_in
from .kernels import multiply
from .quantize import quantize_by_group
from .tilings import Product, Tiling
from .weight import Matrix


def linear(
    x: Tensor,
    layer: Linear[Matrix],
    *,
    norm: Norm | None = None,
    activation: Activation | None = None,
    add_to: Tensor | None = None,
) -> Tensor:
    outputs = [weight.outputs for weight in layer.weights]
    y = x.new_empty(len(x), sum(outputs) // halves(activation)) if add_to is None else add_to
    result = result_in(y, bias=layer.bias, scale=layer.scale, activation=activation, add_to=add_to)
    if not layer.more:
        _multiply(x, layer.weight, norm, result)
        return y
    if norm and len(x) > 1:  # it is applied once for all the matrices
        x = normalize(x, norm)
        norm = None
    products = y if result.is_plain else x.new_empty(len(x), sum(outputs))
    _multiply_each(x, layer.weights, norm, products.split(outputs, 1))
    if products is not y:
        finish(products, result)
    return y


def mlp(
    x: Tensor,
    up: Linear[Matrix],
    down: Linear[Matrix],
    *,
    norm: Norm | None,
    activation: Activation,
    add_to: Tensor | None,
) -> Tensor:
    """cuBLAS cannot apply a gate. Where it takes both products in FP8, the kernel that quantizes between them does."""
    if halves(activation) == 1 or not (_is_by_cublas_in_blocks(x, up) and _is_by_cublas_in_blocks(x, down)):
        return linear(linear(x, up, norm=norm, activation=activation), down, add_to=add_to)
    codes, scales = quantize_by_group(linear(x, up, norm=norm), gate=activation)
    y = x.new_empty(len(x), down.weight.outputs) if add_to is None else add_to
    multiply_fp8_by_block(codes, scales, down.weight, result_in(y, bias=down.bias, scale=down.scale, add_to=add_to))
    return y


def _is_by_cublas_in_blocks(x: Tensor, layer: Linear[Matrix]) -> bool:
    weight = layer.weight
    if layer.more or len(x) <= tilings.MOST_TIMED_ROWS or not weight.is_fp8_in_blocks:
        return False
    product = Product(weight=weight, rows=len(x), inputs=weight.inputs, dtype=x.dtype, has_activation=False)
    return weight.multiplies_in_fp8(x.dtype) and tilings.by_rule(product) == tilings.CUBLAS


def lets_next_kernel_read_early(x: Tensor, layer: Linear[Matrix]) -> bool:
    """Says whether a bare `linear` ends in a kernel that waits for `x` before it lets the next kernel start."""
    if layer.more or layer.weight.FORMAT != "float":
        return False
    return _tiling_for(x, layer.weight, is_normed=False, activation=None).kernel == "tma"


def _multiply(x: Tensor, weight: Matrix, norm: Norm | None, result: Epilogue) -> None:
    tiling = _tiling_for(x, weight, is_normed=norm is not None, activation=result.ACTIVATION.value)
    multiply(x, weight, norm, result, tiling)


def _multiply_each(x: Tensor, weights: Sequence[Matrix], norm: Norm | None, products: Sequence[Tensor]) -> None:
    """No product needs another's result, so GEMVs run side by side. A small one then takes no time of its own."""
    ways = [_tiling_for(x, weight, is_normed=norm is not None, activation=None) for weight in weights]
    # A norm with a bias is a kernel of its own before each GEMV, which would then have to wait for it.
    are_gemvs = all(way.kernel == "gemv" for way in ways) and not (norm and norm.bias is not None)
    for index, (weight, own_products, way) in enumerate(zip(weights, products, ways, strict=True)):
        if are_gemvs:
            way = way._replace(place="beside" if index else "first")
        multiply(x, weight, norm, result_in(own_products), way)


def _tiling_for(x: Tensor, weight: Matrix, *, is_normed: bool, activation: Activation | None) -> Tiling:
    rows, inputs = x.shape
    product = Product(weight=weight, rows=rows, inputs=inputs, dtype=x.dtype, has_activation=activation is not None)
    if rows > tilings.MOST_TIMED_ROWS:
        return tilings.by_rule(product)
    product = product._replace(rows=tilings.row_class(rows))
    key = (weight.form, weight.outputs, inputs, str(x.dtype), product.rows, is_normed, activation or "")
    tiling = fastest(("linear", *key), lambda: tilings.candidates(product))
    if product.rows > 1:  # only a GEMV fetches ahead
        return tiling
    return tiling._replace(ahead=fastest(("ahead", *key), lambda: tilings.bytes_ahead_candidates(weight)))
