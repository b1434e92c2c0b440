// The build tool that compiles the SYCL kernels to SPIR-V, with the compiler inside the SYCL runtime.
// Usage: compile_kernels SOURCE OUTPUT_DIRECTORY [COMPILER_OPTION...]
// Writes NAME.spv for each kernel, and kernel_images.inc, which holds them all as C++ initializers.
#include <filesystem>
#include <fstream>
#include <iostream>
#include <regex>
#include <sycl/sycl.hpp>

namespace experimental = sycl::ext::oneapi::experimental;

int main(int argument_count, char** arguments) try {
  const std::filesystem::path output_directory = arguments[2];
  std::vector<std::string> options(arguments + 3, arguments + argument_count);
  options.push_back("-fsycl-device-code-split=per_kernel");
  // The runtime compiles only for a device that exists. The SPIR-V is the same for all devices.
  const sycl::context context{sycl::device(sycl::cpu_selector_v)};
  auto source = experimental::create_kernel_bundle_from_source(context, experimental::source_language::sycl,
                                                               "#include \"" + std::string(arguments[1]) + "\"");
  const auto bundle = experimental::compile(source, experimental::properties{experimental::build_options{options}});

  std::ostringstream initializers;
  for (const auto& image : bundle) {
    // The accessor is declared for built images only, but building would also generate unused code for the CPU.
    const auto content = image.ext_oneapi_get_backend_content<sycl::bundle_state::executable>();
    const std::string spirv(reinterpret_cast<const char*>(content.data()), content.size());
    std::smatch name;
    if (!std::regex_search(spirv, name, std::regex("__sycl_kernel_(\\w+)"))) continue;
    std::ofstream(output_directory / (name.str(1) + ".spv"), std::ios::binary) << spirv;
    initializers << "{\"" << name[1] << "\", \"" << std::oct;
    for (const unsigned char byte : spirv) initializers << '\\' << int{byte};
    initializers << "\"sv},\n";
  }
  return !(std::ofstream(output_directory / "kernel_images.inc") << initializers.str() << std::flush);
} catch (const std::exception& error) {
  std::cerr << "compile_kernels: " << error.what() << '\n';
  return 1;
}
