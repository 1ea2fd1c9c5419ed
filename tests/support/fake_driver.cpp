// A stand-in for libcuda that notes, as a line of JSON, each thing that an exported header asks of it.
#include <cuda.h>

#include <cstdio>
#include <cstring>
#include <deque>
#include <map>
#include <string>

namespace {
std::string gpu_name;
int gpu_capability, gpu_sms;
unsigned long long context_id;
std::string events;
std::deque<std::string> functions, descriptors;
std::map<CUfunction, int> shared_limits;
std::map<std::string, std::string> signatures;

template <class T>
std::string list(const T* items, int count) {
  std::string text;
  for (int i = 0; i < count; ++i) text += (i ? "," : "") + std::to_string(items[i]);
  return "[" + text + "]";
}

template <class... T>
std::string format(const char* pattern, T... values) {
  char text[4096];
  std::snprintf(text, sizeof text, pattern, values...);
  return text;
}
}  // namespace

extern "C" {
void fake_context(const char* name, int capability, int sms) {
  gpu_name = name, gpu_capability = capability, gpu_sms = sms, ++context_id;
}

// A letter for each parameter: i for an int, f for a float, p for a pointer or an int64, t for a tensor map.
void fake_signature(const char* entry, const char* letters) { signatures[entry] = letters; }

const char* fake_events() {
  static std::string taken;
  taken.swap(events), events.clear();
  return taken.c_str();
}

CUresult cuCtxGetId(CUcontext, unsigned long long* id) { return *id = context_id, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* device) { return *device = 0, CUDA_SUCCESS; }
CUresult cuDeviceGetName(char* name, int room, CUdevice) {
  return std::snprintf(name, room, "%s", gpu_name.c_str()), CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR   ? gpu_capability / 10
           : attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR ? gpu_capability % 10
                                                                       : gpu_sms;
  return CUDA_SUCCESS;
}

// An ELF file's header says where its last table ends, which is its size.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  const auto* bytes = static_cast<const unsigned char*>(image);
  unsigned long long programs, sections, sum = 0;
  unsigned short sizes[4];
  std::memcpy(&programs, bytes + 32, 8), std::memcpy(&sections, bytes + 40, 8), std::memcpy(sizes, bytes + 54, 8);
  const auto size = std::max(programs + sizes[0] * sizes[1], sections + sizes[2] * sizes[3]);
  for (size_t i = 0; i < size; ++i) sum += (i + 1) * bytes[i];
  events += format("{\"load\":%llu}\n", sum);
  return *module = CUmodule(1), CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  return *function = CUfunction(&functions.emplace_back(name)), CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* bytes, CUfunction_attribute, CUfunction function) {
  return *bytes = shared_limits.try_emplace(function, 48 * 1024).first->second, CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute, int bytes) {
  return shared_limits[function] = bytes, CUDA_SUCCESS;
}

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream stream) {
  events += format("{\"allocate\":%zu,\"stream\":%zu}\n", bytes, size_t(stream));
  return *address = 1 << 30, CUDA_SUCCESS;
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  return events += format("{\"free\":%llu,\"stream\":%zu}\n", address, size_t(stream)), CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t bytes, CUstream stream) {
  events += format("{\"set\":%llu,\"to\":%d,\"bytes\":%zu,\"stream\":%zu}\n", address, value, bytes, size_t(stream));
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* shape, const cuuint64_t* pitches, const cuuint32_t* box,
                                const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  if (size_t(map) % 64) return CUDA_ERROR_INVALID_VALUE;
  const int item_bytes[] = {1, 2, 4, 4, 8}, swizzle_bytes[] = {0, 32, 64, 128};
  map->opaque[0] = descriptors.size();
  descriptors.push_back(format("[%zu,%d,%s,%s,%s,%d]", size_t(address), item_bytes[type], list(shape, rank).c_str(),
                               list(pitches, rank - 1).c_str(), list(box, rank).c_str(), swizzle_bytes[swizzle]));
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** values, void**) {
  const std::string& entry = *reinterpret_cast<std::string*>(function);
  if (int(config->sharedMemBytes) > shared_limits[function]) return CUDA_ERROR_INVALID_VALUE;
  std::string args;
  for (const char letter : signatures[entry]) {
    void* value = *values++;
    args += args.empty() ? "" : ",";
    args += letter == 'i'   ? std::to_string(*static_cast<int*>(value))
            : letter == 'f' ? std::to_string(*static_cast<float*>(value))
            : letter == 'p' ? std::to_string(*static_cast<CUdeviceptr*>(value))
                            : descriptors[static_cast<CUtensorMap*>(value)->opaque[0]];
  }
  unsigned cluster = 1, dependent = 0;
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    const auto& [id, pad, value] = config->attrs[i];
    if (id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) cluster = value.clusterDim.x * value.clusterDim.y * value.clusterDim.z;
    if (id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) dependent = value.programmaticStreamSerializationAllowed;
  }
  events += format("{\"entry\":\"%s\",\"args\":[%s],\"grid\":[%u,%u,%u],\"block\":[%u,%u,%u],\"shared_bytes\":%u,"
                   "\"cluster\":%u,\"dependent\":%u,\"stream\":%zu}\n",
                   entry.c_str(), args.c_str(), config->gridDimX, config->gridDimY, config->gridDimZ,
                   config->blockDimX, config->blockDimY, config->blockDimZ, config->sharedMemBytes, cluster, dependent,
                   size_t(config->hStream));
  return CUDA_SUCCESS;
}
}
