cmake_minimum_required(VERSION 3.25)
project(complete_text LANGUAGES C CXX)

# An output folder of `mpkc compile`, which CMAKE_PREFIX_PATH names.
find_package(model CONFIG REQUIRED)

# PyTorch's tokenizers library reads the folder's tokenizer.json. PyPI has its source, as pytorch-tokenizers.
set(TOKENIZERS_SOURCE "" CACHE PATH "The unpacked source of pytorch-tokenizers 1.0.1")
if(NOT EXISTS "${TOKENIZERS_SOURCE}/CMakeLists.txt")
  message(FATAL_ERROR "Set TOKENIZERS_SOURCE to the unpacked source of pytorch-tokenizers 1.0.1")
endif()
set(SUPPORT_REGEX_LOOKAHEAD ON CACHE BOOL "Most tokenizers split words with a lookahead")
add_subdirectory("${TOKENIZERS_SOURCE}" tokenizers EXCLUDE_FROM_ALL SYSTEM)

add_executable(complete_text main.cpp)
target_compile_features(complete_text PRIVATE cxx_std_17)
target_link_libraries(complete_text PRIVATE mpkc::model tokenizers::tokenizers)
target_compile_definitions(complete_text PRIVATE "MODEL_FOLDER=\"${model_FOLDER}\"")

# The installed program uses the model's folder where it is.
set_target_properties(complete_text PROPERTIES INSTALL_RPATH "${model_FOLDER}")
install(TARGETS complete_text)
