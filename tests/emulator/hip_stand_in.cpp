// A stand-in for libamdhip64 and libhiprtc. It includes HIP's own headers, so every name, signature
// and constant is theirs, and it hands the work to hip_stand_in.py.

#include <hip/hip_runtime_api.h>
#include <hip/hiprtc.h>

#include <cstring>
#include <string>
#include <vector>

// Each returns null, or the text of an error.
struct Hooks {
  const char* (*compile)(const char* source, int headers, const char** names, const char** texts,
                         int option_count, const char** options, const char** code, size_t* size);
  const char* (*find_kernel)(const void* image, const char* name, void** kernel);
  const char* (*launch)(void* kernel, const unsigned* shape, unsigned lds_bytes, void* stream,
                        const void* arguments, size_t size);
};

struct _hiprtcProgram {
  std::string source, log, code;
  std::vector<std::string> header_names, header_texts;
};

namespace {

Hooks hooks;
std::string failure;
hipError_t last_error = hipSuccess;

hipError_t report(const char* text, hipError_t error) {
  if (text == nullptr) return hipSuccess;
  failure = text;
  return last_error = error;
}

std::vector<const char*> pointers(const std::vector<std::string>& texts) {
  std::vector<const char*> result;
  for (const std::string& text : texts) result.push_back(text.c_str());
  return result;
}

hiprtcResult give_size(const std::string& bytes, size_t* size) {
  *size = bytes.size();
  return HIPRTC_SUCCESS;
}

hiprtcResult give_bytes(const std::string& bytes, char* buffer) {
  std::memcpy(buffer, bytes.data(), bytes.size());
  return HIPRTC_SUCCESS;
}

}  // namespace

extern "C" {

void stand_in_connect(const Hooks* given) { hooks = *given; }

hipError_t hipRuntimeGetVersion(int* version) {
  *version = __clang_major__;  // no real release's, so that the disk cache keeps them apart
  return hipSuccess;
}

const char* hipGetErrorString(hipError_t) { return failure.c_str(); }

hipError_t hipGetLastError() {
  const hipError_t error = last_error;
  last_error = hipSuccess;
  return error;
}

// Like a runtime that loads lazily, it keeps only the address of the image.
hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  *module = static_cast<hipModule_t>(const_cast<void*>(image));
  return report(std::memcmp(image, "\177ELF", 4) ? "invalid image" : nullptr, hipErrorInvalidImage);
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  return report(hooks.find_kernel(module, name, reinterpret_cast<void**>(function)),
                hipErrorNotFound);
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned grid_x, unsigned grid_y,
                                 unsigned grid_z, unsigned block_x, unsigned block_y,
                                 unsigned block_z, unsigned lds_bytes, hipStream_t stream,
                                 void** parameters, void** extra) {
  if (parameters || !extra || extra[0] != HIP_LAUNCH_PARAM_BUFFER_POINTER ||
      extra[2] != HIP_LAUNCH_PARAM_BUFFER_SIZE || extra[4] != HIP_LAUNCH_PARAM_END) {
    return report("invalid argument", hipErrorInvalidValue);
  }
  const unsigned shape[] = {grid_x, grid_y, grid_z, block_x, block_y, block_z};
  const size_t size = *static_cast<size_t*>(extra[3]);
  return report(hooks.launch(function, shape, lds_bytes, stream, extra[1], size),
                hipErrorLaunchFailure);
}

const char* hiprtcGetErrorString(hiprtcResult) { return "HIPRTC_ERROR"; }

hiprtcResult hiprtcCreateProgram(hiprtcProgram* program, const char* source, const char*, int count,
                                 const char** texts, const char** names) {
  *program = new _hiprtcProgram{source, "", "", {names, names + count}, {texts, texts + count}};
  return HIPRTC_SUCCESS;
}

hiprtcResult hiprtcCompileProgram(hiprtcProgram program, int count, const char** options) {
  auto names = pointers(program->header_names), texts = pointers(program->header_texts);
  const char* code;
  size_t size;
  if (const char* log = hooks.compile(program->source.c_str(), names.size(), names.data(),
                                      texts.data(), count, options, &code, &size)) {
    program->log = log;
    return HIPRTC_ERROR_COMPILATION;
  }
  program->code.assign(code, size);
  return HIPRTC_SUCCESS;
}

hiprtcResult hiprtcGetProgramLogSize(hiprtcProgram program, size_t* size) {
  return give_size(program->log, size);
}

hiprtcResult hiprtcGetProgramLog(hiprtcProgram program, char* log) {
  return give_bytes(program->log, log);
}

hiprtcResult hiprtcGetCodeSize(hiprtcProgram program, size_t* size) {
  return give_size(program->code, size);
}

hiprtcResult hiprtcGetCode(hiprtcProgram program, char* code) {
  return give_bytes(program->code, code);
}

hiprtcResult hiprtcDestroyProgram(hiprtcProgram* program) {
  delete *program;
  return HIPRTC_SUCCESS;
}

}  // extern "C"
