cmake_minimum_required(VERSION 3.18)
project(plain_graph LANGUAGES CXX)

# An output folder of `mpkc compile`, which CMAKE_PREFIX_PATH names.
find_package(model CONFIG REQUIRED)

add_executable(plain_graph main.cpp)
target_link_libraries(plain_graph PRIVATE mpkc::model)
target_compile_definitions(plain_graph PRIVATE "MODEL_FOLDER=\"${model_FOLDER}\"")

option(EMULATED "The model was compiled with --arch host, so there is no CUDA")
if(EMULATED)
  target_compile_definitions(plain_graph PRIVATE EMULATED)
else()
  find_package(CUDAToolkit REQUIRED)
  target_link_libraries(plain_graph PRIVATE CUDA::cudart)
endif()

# The installed program uses the model's folder where it is.
set_target_properties(plain_graph PROPERTIES INSTALL_RPATH "${model_FOLDER}" INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS plain_graph)
