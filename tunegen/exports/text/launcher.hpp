// ---- A launch as data

template <class T>
struct Span {
  const T* first = nullptr;
  size_t size = 0;

  constexpr Span() = default;
  template <size_t N>
  constexpr Span(const T (&items)[N]) : first(items), size(N) {}
  const T* begin() const { return first; }
  const T* end() const { return first + size; }
};

// A number that may follow the run-time m.
struct Extent {
  long long per, times, most, plus;

  long long at(long long m) const { return std::min(times * ((m + per - 1) / per), most) + plus; }
};

inline constexpr long long kNoLimit = INT64_MAX;
constexpr Extent per_rows(long long per, long long times, long long most, long long plus) { return {per, times, most, plus}; }
constexpr Extent fixed(long long value) { return {1, 0, kNoLimit, value}; }

struct TensorMap {
  int item_bytes, rank;
  Extent shape[5];
  cuuint64_t pitches[4];
  cuuint32_t box[5];
  int swizzle_bytes;
};

// An address or a number, in its first bytes. A call's values are its tensors, its scalars and then its temporaries.
using Word = unsigned long long;

template <class T>
Word word_of(T value) {
  Word word = 0;
  std::memcpy(&word, &value, sizeof value);
  return word;
}

template <class T>
std::optional<Word> narrowed(long long count) {
  using Limits = std::numeric_limits<T>;
  if (double(count) > double(Limits::max()) || double(count) < double(Limits::lowest())) return std::nullopt;
  return word_of(T(count));
}

struct Argument {
  int slot;                                   // a position among the call's values, or -1
  const TensorMap* map;                       // if given, the kernel gets this descriptor in place of that address
  Word bits;                                  // without a slot: a constant,
  Extent count;                               // or a number that follows m,
  std::optional<Word> (*convert)(long long);  // in the type that this gives it
};

constexpr Argument given(int slot) { return {slot, nullptr, 0, {}, nullptr}; }
constexpr Argument mapped(int slot, const TensorMap* map) { return {slot, map, 0, {}, nullptr}; }
constexpr Argument constant(Word bits) { return {-1, nullptr, bits, {}, nullptr}; }
template <class T>
constexpr Argument counted(Extent count) {
  return {-1, nullptr, 0, count, narrowed<T>};
}

struct Zeroed {
  int slot;
  Extent bytes;
};

struct Pass {
  const char* entry;
  Span<Argument> arguments;
  Extent grid[3];
  unsigned block[3], shared_bytes, cluster;
  bool dependent;
};

struct Kernel {
  const char* description;
  const char* cubin;  // in base64
  Span<Pass> passes;
  Span<Extent> temporaries;
  Span<Zeroed> zeroed;
  Span<bool> takes;  // for each tensor of Tensors
};

struct Gpu {
  int capability;
  const char* name;  // empty for any GPU of that capability
  int sms;
};

// ---- Choosing a kernel

template <class T, class Value>
bool usual(const std::optional<T>& field, Value value) {
  return !field || *field == value;
}

// What has been learnt about, and loaded into, one context. A context's id is never reused.
struct Context {
  int gpu = -1;
  std::map<const char*, CUmodule> modules;
  std::map<const Pass*, CUfunction> functions;
};

inline std::mutex contexts_mutex;
inline std::map<unsigned long long, Context> contexts;

inline CUresult identify(Span<Gpu> gpus, int* position) {
  CUdevice device;
  char name[256];
  int major, minor, sms;
  CUresult error = cuCtxGetDevice(&device);
  if (!error) error = cuDeviceGetName(name, sizeof name, device);
  if (!error) error = cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
  if (!error) error = cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
  if (!error) error = cuDeviceGetAttribute(&sms, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
  if (error) return error;
  const Gpu* found = std::find_if(gpus.begin(), gpus.end(), [&](const Gpu& gpu) {
    return gpu.capability == 10 * major + minor && (!*gpu.name || (!std::strcmp(gpu.name, name) && gpu.sms == sms));
  });
  if (found == gpus.end()) return CUDA_ERROR_NO_BINARY_FOR_GPU;
  *position = int(found - gpus.begin());
  return CUDA_SUCCESS;
}

template <class Problem>
CUresult find(Span<Gpu> gpus, const Kernel* choose(int, const Problem&), const Problem& problem, const Kernel** kernel) {
  unsigned long long id;
  if (CUresult error = cuCtxGetId(nullptr, &id)) return error;
  std::lock_guard<std::mutex> lock(contexts_mutex);
  int& gpu = contexts[id].gpu;
  if (CUresult error = gpu < 0 ? identify(gpus, &gpu) : CUDA_SUCCESS) return error;
  *kernel = choose(gpu, problem);
  return *kernel ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

// ---- Loading it

inline std::vector<unsigned char> from_base64(std::string_view text) {
  constexpr std::string_view digits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::vector<unsigned char> bytes;
  unsigned bits = 0, count = 0;
  for (char digit : text.substr(0, text.find('='))) {
    bits = bits << 6 | unsigned(digits.find(digit));
    if ((count += 6) >= 8) bytes.push_back(static_cast<unsigned char>(bits >> (count -= 8)));
  }
  return bytes;
}

inline CUresult load(const Kernel& kernel, const Pass& pass, CUfunction* function) {
  unsigned long long id;
  if (CUresult error = cuCtxGetId(nullptr, &id)) return error;
  std::lock_guard<std::mutex> lock(contexts_mutex);
  Context& context = contexts[id];
  if ((*function = context.functions[&pass])) return CUDA_SUCCESS;

  CUmodule& module = context.modules[kernel.cubin];
  constexpr auto limit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
  int allowed = 0;
  CUresult error = module ? CUDA_SUCCESS : cuModuleLoadData(&module, from_base64(kernel.cubin).data());
  if (!error) error = cuModuleGetFunction(function, module, pass.entry);
  // Only ever raise the limit: other passes may share this function.
  if (!error) error = cuFuncGetAttribute(&allowed, limit, *function);
  if (!error && int(pass.shared_bytes) > allowed) error = cuFuncSetAttribute(*function, limit, int(pass.shared_bytes));
  if (!error) context.functions[&pass] = *function;
  return error;
}

// ---- Launching it

inline CUresult encode(const TensorMap& map, CUdeviceptr address, long long m, CUtensorMap* descriptor) {
  cuuint64_t shape[5];
  for (int axis = 0; axis < map.rank; ++axis) shape[axis] = cuuint64_t(map.shape[axis].at(m));
  const cuuint32_t steps[5] = {1, 1, 1, 1, 1};
  const auto type = map.item_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                    : map.item_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                    : map.item_bytes == 4 ? CU_TENSOR_MAP_DATA_TYPE_UINT32
                                          : CU_TENSOR_MAP_DATA_TYPE_UINT64;
  const auto swizzle = map.swizzle_bytes == 32    ? CU_TENSOR_MAP_SWIZZLE_32B
                       : map.swizzle_bytes == 64  ? CU_TENSOR_MAP_SWIZZLE_64B
                       : map.swizzle_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B
                                                  : CU_TENSOR_MAP_SWIZZLE_NONE;
  return cuTensorMapEncodeTiled(descriptor, type, cuuint32_t(map.rank), reinterpret_cast<void*>(address), shape,
                                map.pitches, map.box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

inline CUresult launch(const Kernel& kernel, const Pass& pass, long long m, Word* words, CUstream stream) {
  CUfunction function;
  if (CUresult error = load(kernel, pass, &function)) return error;

  std::vector<CUtensorMap> descriptors(pass.arguments.size);
  std::vector<Word> numbers(pass.arguments.size);
  std::vector<void*> values;
  for (const Argument& argument : pass.arguments) {
    if (argument.map) {
      CUtensorMap* descriptor = &descriptors[values.size()];
      if (CUresult error = encode(*argument.map, words[argument.slot], m, descriptor)) return error;
      values.push_back(descriptor);
    } else if (argument.slot >= 0) {
      values.push_back(&words[argument.slot]);
    } else {
      const std::optional<Word> number = argument.convert ? argument.convert(argument.count.at(m)) : argument.bits;
      if (!number) return CUDA_ERROR_INVALID_VALUE;
      values.push_back(&(numbers[values.size()] = *number));
    }
  }

  CUlaunchAttribute attributes[2] = {};
  CUlaunchConfig config = {};
  config.gridDimX = unsigned(pass.grid[0].at(m));
  config.gridDimY = unsigned(pass.grid[1].at(m));
  config.gridDimZ = unsigned(pass.grid[2].at(m));
  config.blockDimX = pass.block[0];
  config.blockDimY = pass.block[1];
  config.blockDimZ = pass.block[2];
  config.sharedMemBytes = pass.shared_bytes;
  config.hStream = stream;
  config.attrs = attributes;
  if (pass.dependent) {
    CUlaunchAttribute& early = attributes[config.numAttrs++];
    early.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    early.value.programmaticStreamSerializationAllowed = 1;
  }
  if (pass.cluster > 1) {
    CUlaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    cluster.value.clusterDim = {pass.cluster, 1, 1};
  }
  return cuLaunchKernelEx(&config, function, values.data(), nullptr);
}

inline size_t padded(const Extent& temporary, long long m) { return size_t(temporary.at(m) + 255) / 256 * 256; }

inline size_t workspace_bytes(const Kernel& kernel, long long m) {
  size_t bytes = 0;
  for (const Extent& temporary : kernel.temporaries) bytes += padded(temporary, m);
  return bytes;
}

inline CUresult run(const Kernel& kernel, long long m, std::vector<Word> words, CUstream stream, CUdeviceptr workspace) {
  for (size_t i = 0; i < kernel.takes.size; ++i)
    if (words[i] % 16 || kernel.takes.first[i] != (words[i] != 0)) return CUDA_ERROR_INVALID_VALUE;
  if (workspace % 16) return CUDA_ERROR_INVALID_VALUE;

  const size_t bytes_to_allocate = workspace ? 0 : workspace_bytes(kernel, m);
  if (bytes_to_allocate)
    if (CUresult error = cuMemAllocAsync(&workspace, bytes_to_allocate, stream)) return error;
  CUdeviceptr next = workspace;
  for (const Extent& temporary : kernel.temporaries)
    words.push_back(std::exchange(next, next + padded(temporary, m)));

  CUresult error = CUDA_SUCCESS;
  for (const Zeroed& zeroed : kernel.zeroed)
    if (!error) error = cuMemsetD8Async(words[zeroed.slot], 0, size_t(zeroed.bytes.at(m)), stream);
  for (const Pass& pass : kernel.passes)
    if (!error) error = launch(kernel, pass, m, words.data(), stream);
  const CUresult freed = bytes_to_allocate ? cuMemFreeAsync(workspace, stream) : CUDA_SUCCESS;
  return error ? error : freed;
}
