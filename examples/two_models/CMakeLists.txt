cmake_minimum_required(VERSION 3.18)
project(two_models LANGUAGES CXX)

# mpkc_DIR is what `mpkc config --cmakedir` prints.
find_package(mpkc CONFIG REQUIRED)

set(MODEL "" CACHE FILEPATH "A decoder's .onnx or .pt2 file")
set(OPTIONS "" CACHE STRING "A list of options for `mpkc compile`")
mpkc_add_model(own MODEL "${MODEL}" OPTIONS ${OPTIONS})

add_executable(two_models main.cpp)
target_link_libraries(two_models PRIVATE mpkc::own)
target_compile_definitions(two_models PRIVATE "OWN_FOLDER=\"${own_FOLDER}\"")

# The installed program uses the model's folder where it is, in the build tree.
set_target_properties(two_models PROPERTIES INSTALL_RPATH "${own_FOLDER}")
install(TARGETS two_models)
