# find_package(mpkc CONFIG), with mpkc_DIR set to what `mpkc config --cmakedir` prints, gives:
#
#   mpkc::headers
#     For a program that opens its models at run time.
#   mpkc_add_model(NAME MODEL <file> [OPTIONS <option>...])
#     Compiles a model as part of the build. It defines mpkc::NAME, NAME_FOLDER and NAME_LIBRARY, as the package in an
#     output folder does. MPKC_COMMAND may name the program.

if(NOT TARGET mpkc::headers)
  get_filename_component(_mpkc_headers "${CMAKE_CURRENT_LIST_DIR}/../runtime_cpp/include" ABSOLUTE)
  add_library(mpkc::headers INTERFACE IMPORTED)
  set_target_properties(mpkc::headers PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES "${_mpkc_headers}"
    INTERFACE_LINK_LIBRARIES "${CMAKE_DL_LIBS}")
endif()

function(mpkc_add_model name)
  cmake_parse_arguments(PARSE_ARGV 1 given "" MODEL OPTIONS)
  if(NOT given_MODEL OR given_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "mpkc_add_model takes NAME MODEL <file> [OPTIONS <option>...]")
  endif()
  find_program(MPKC_COMMAND mpkc REQUIRED)
  get_filename_component(model "${given_MODEL}" ABSOLUTE)
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/${name}.mpkc")
  set(library "${folder}/lib${name}.so")
  add_custom_command(OUTPUT "${library}"
    COMMAND "${MPKC_COMMAND}" compile "${model}" -o "${folder}" --name "${name}" ${given_OPTIONS}
    DEPENDS "${model}" "${MPKC_COMMAND}"
    VERBATIM)
  add_custom_target(mpkc_compile_${name} ALL DEPENDS "${library}")

  add_library(mpkc::${name} SHARED IMPORTED)
  set_target_properties(mpkc::${name} PROPERTIES
    IMPORTED_LOCATION "${library}"
    IMPORTED_NO_SONAME TRUE
    INTERFACE_LINK_LIBRARIES mpkc::headers)
  add_dependencies(mpkc::${name} mpkc_compile_${name})
  set(${name}_FOLDER "${folder}" PARENT_SCOPE)
  set(${name}_LIBRARY "${library}" PARENT_SCOPE)
endfunction()
