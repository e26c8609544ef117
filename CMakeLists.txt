cmake_minimum_required(VERSION 3.18)
project(mpkc LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

# The module reads, builds and loads artifacts. The rest of the runtime is compiled into each model's library.
pybind11_add_module(_runtime NO_EXTRAS
  runtime_cpp/python/module.cpp
  runtime_cpp/src/artifact/blob.cpp
  runtime_cpp/python/builder.cpp
  runtime_cpp/python/library.cpp)
target_compile_features(_runtime PRIVATE cxx_std_17)
target_compile_options(_runtime PRIVATE -Wall -Wextra -O2)
target_include_directories(_runtime PRIVATE runtime_cpp runtime_cpp/include)
target_link_libraries(_runtime PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

install(TARGETS _runtime DESTINATION mpkc)
install(DIRECTORY cmake templates runtime_cpp DESTINATION mpkc PATTERN python EXCLUDE)
