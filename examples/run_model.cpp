// Runs a scripted model or an AOTInductor package that calls fused_ops, without Python.
// docs/deployment.md says how to build it.
#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/script.h>

#include <filesystem>
#include <fstream>
#include <iostream>

namespace {

using Tensors = std::vector<torch::Tensor>;

Tensors read_tensors(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot read " + path);
  Tensors tensors;
  const auto list = torch::jit::pickle_load({std::istreambuf_iterator<char>(file), {}});
  for (const torch::IValue& item : list.toListRef()) tensors.push_back(item.toTensor());
  return tensors;
}

void write_tensors(const std::string& path, const Tensors& tensors) {
  const std::vector<char> bytes = torch::jit::pickle_save(tensors);
  std::ofstream file(path, std::ios::binary);
  if (!file.write(bytes.data(), bytes.size()).flush()) {
    throw std::runtime_error("cannot write " + path);
  }
}

Tensors run(const std::string& model, const Tensors& inputs) {
  if (model.ends_with(".pt2")) return torch::inductor::AOTIModelPackageLoader(model).run(inputs);
  auto module = torch::jit::load(model, inputs.at(0).device());
  const torch::InferenceMode inference;  // The operators' derivatives are defined in Python.
  return {module.forward({inputs.begin(), inputs.end()}).toTensor()};
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 5) {
    std::cerr << "usage: run_model LIBRARY MODEL INPUTS OUTPUTS\n";
    return 2;
  }
  try {
    const std::string outputs = arguments[4];
    if (std::filesystem::exists(outputs)) throw std::runtime_error(outputs + " exists already");
    // Loading the library registers its operators.
    if (!dlopen(arguments[1], RTLD_NOW)) throw std::runtime_error(dlerror());
    write_tensors(outputs, run(arguments[2], read_tensors(arguments[3])));
  } catch (const std::exception& error) {
    std::cerr << "run_model: " << error.what() << '\n';
    return 1;
  }
}
