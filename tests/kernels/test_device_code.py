"""Which parts of an author's file reach NVRTC."""

import pytest

from tunegen.kernels.cuda_files.device_code import without_host_code

KERNEL = "template <int N = 4> __global__ void k(int* y) { *y = helper(BY_MACRO(0xFF'FF)) + '}'; }\n"


def kept(text):
    (result,) = without_host_code((text,), ("k",))
    assert result.count("\n") == text.count("\n")
    return result


@pytest.mark.parametrize(
    "code",
    [
        "DEVICE_INLINE int helper(int x) { return deeper(x); }\nint deeper(int x) { return x; }",
        "#define BY_MACRO(x) hidden(x)\nconstexpr int hidden(int x) { return x; }",
        "__host__ __device__ float unused(float x) { return x; }",
        "__global__ void another() { cudaStream_t s; k<<<1, 1>>>(0); }",
        "struct alignas(16) Pair { int a, b; };\ntypedef struct __align__(8) { int a; } One;",
        "INLINE Pair operator+(Pair a, Pair b) { return a; }",
        "template <> struct Traits<float> { static int size() { return 4; } };",
        "const int SIZE = max(1, 2);\nusing Function = void(int);\nenum Mode { A, B };\nstatic_assert(SIZE);",
        "DEFINE_MMA(16)\nDEFINE_MMA(32);\nDEFINE_KERNEL(other) { return; }",
        'auto text = R"x(void f() { k<<<1, 1>>>(); )x"; /* void g() { */ // }',
        "#if A\nint f(int a) {\n#else\nint f(long a) {\n#endif\n}",
    ],
)
def test_what_a_kernel_may_need_stays(code):
    assert kept(f"{code}\n{KERNEL}") == f"{code}\n{KERNEL}"


@pytest.mark.parametrize(
    "code",
    [
        "void k(int* y, int n) {\n#define GO(N) \\\n  k<N><<<1, 1>>>(y)\n  GO(1);\n}",
        "torch::Tensor helper(torch::Tensor x) { return x; }",
        "template <class T, int N = 2>\nstatic auto reference(T* x) -> float { return rand(); }",
        "void run(int n) { launch([] __device__(int i) {}); }\ntemplate void launch<float>(float*);",
        'int main(int argc, char** argv) { puts("}"); }',
        'TORCH_LIBRARY(mine, m) { m.def("f"); }\nPYBIND11_MODULE(NAME, m) {}',
        "struct Timer {\n  cudaEvent_t start;\n  void stop() {}\n};",
        "static std::vector<int> sizes = {1, 2};\nusing namespace at;\nnamespace py = pybind11;",
    ],
)
@pytest.mark.parametrize("around", ["{}", "namespace a::b {{ namespace {{\n{}\n}} }}", 'extern "C" {{\n{}\n}}'])
def test_host_code_is_left_out(code, around):
    assert kept(f"{around.format(code)}\n{KERNEL}").split() == f"{around.format('')}\n{KERNEL}".split()


def test_a_macro_that_only_the_host_uses_keeps_no_function():
    assert "exit" not in kept(f"#define CHECK(e) check(e)\nvoid check(int e) {{ exit(e); }}\n{KERNEL}")


def test_a_macros_declarations_and_the_conditionals_outlive_the_host_code_beside_them():
    text = "DEFINE_MMA(16)\n#if A\nvoid run() {\n#else\nvoid run(int) {}\n#endif\n"
    assert kept(text + "}\n").split() == ["DEFINE_MMA(16)", "#if", "A", "#else", "#endif"]
