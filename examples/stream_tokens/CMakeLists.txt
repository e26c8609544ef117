cmake_minimum_required(VERSION 3.18)
project(stream_tokens LANGUAGES CXX)

# An output folder of `mpkc compile`, which CMAKE_PREFIX_PATH names.
find_package(model CONFIG REQUIRED)

add_executable(stream_tokens main.cpp)
target_link_libraries(stream_tokens PRIVATE mpkc::model)
target_compile_definitions(stream_tokens PRIVATE "MODEL_FOLDER=\"${model_FOLDER}\"")

# The installed program uses the model's folder where it is.
set_target_properties(stream_tokens PROPERTIES INSTALL_RPATH "${model_FOLDER}")
install(TARGETS stream_tokens)
