# The CMake package of mosaic-opt: find_package(MosaicOpt). It defines
#
#   mosaic_add_kernel(<target> <file.mlir>
#     [ARCH <arch>] [LEGALIZE] [EMIT <kind>...] [MAX_SPILL_BYTES <n>]
#     [OUTPUT_DIRECTORY <dir>] [EXCLUDE_FROM_ALL] [FLAGS <flag>...])
#
# which verifies and compiles the file at build time. The kinds are ptx (the default), cubin,
# resources and resources-json. Each output's path is a variable and a property of the target:
# <target>_PTX and MOSAIC_PTX, <target>_RESOURCES_JSON and MOSAIC_RESOURCES_JSON, and so on.

if(CMAKE_VERSION VERSION_LESS 3.20)
  message(FATAL_ERROR "mosaic-opt needs CMake 3.20 or later")
endif()
cmake_policy(PUSH)
cmake_policy(VERSION 3.20)

# The program that was installed with this file wins over any other on PATH.
find_program(MOSAIC_OPT_EXECUTABLE mosaic-opt NO_DEFAULT_PATH HINTS
  "${CMAKE_CURRENT_LIST_DIR}/../../../../../bin"    # <prefix>/lib/python3.x/site-packages
  "${CMAKE_CURRENT_LIST_DIR}/../../../.venv/bin")   # a checkout
find_program(MOSAIC_OPT_EXECUTABLE mosaic-opt)
if(NOT MOSAIC_OPT_EXECUTABLE)
  set(MosaicOpt_FOUND FALSE)
  set(MosaicOpt_NOT_FOUND_MESSAGE
    "found no mosaic-opt program; put it on PATH, or set MOSAIC_OPT_EXECUTABLE")
endif()

function(mosaic_add_kernel target source)
  cmake_parse_arguments(PARSE_ARGV 2 arg
    "LEGALIZE;EXCLUDE_FROM_ALL" "ARCH;MAX_SPILL_BYTES;OUTPUT_DIRECTORY" "EMIT;FLAGS")
  set(call "mosaic_add_kernel(${target})")
  if(NOT MOSAIC_OPT_EXECUTABLE)
    message(FATAL_ERROR "${call}: ${MosaicOpt_NOT_FOUND_MESSAGE}")
  endif()
  if(DEFINED arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "${call}: unknown arguments: ${arg_UNPARSED_ARGUMENTS}")
  endif()
  # An empty list of flags is harmless; an empty limit would check nothing.
  list(REMOVE_ITEM arg_KEYWORDS_MISSING_VALUES FLAGS)
  foreach(keyword ARCH MAX_SPILL_BYTES)
    if(keyword IN_LIST ARGN AND "${arg_${keyword}}" STREQUAL "")
      list(APPEND arg_KEYWORDS_MISSING_VALUES ${keyword})
    endif()
  endforeach()
  if(arg_KEYWORDS_MISSING_VALUES)
    list(GET arg_KEYWORDS_MISSING_VALUES 0 keyword)
    message(FATAL_ERROR "${call}: ${keyword} needs a value")
  endif()

  set(flags ${arg_FLAGS})
  if(arg_LEGALIZE)
    # First, because a native pass among the flags needs legal IR.
    list(PREPEND flags --mosaic-legalize)
  endif()
  if(DEFINED arg_ARCH)
    list(APPEND flags "--arch=${arg_ARCH}")
  endif()
  if(DEFINED arg_MAX_SPILL_BYTES)
    list(APPEND flags "--max-spill-bytes=${arg_MAX_SPILL_BYTES}")
  endif()
  if(NOT DEFINED arg_EMIT)
    set(arg_EMIT ptx)
  endif()
  string(TOLOWER "${arg_EMIT}" kinds)
  list(REMOVE_DUPLICATES kinds)

  get_filename_component(source "${source}" ABSOLUTE BASE_DIR "${CMAKE_CURRENT_SOURCE_DIR}")
  cmake_path(APPEND CMAKE_CURRENT_BINARY_DIR "${arg_OUTPUT_DIRECTORY}" OUTPUT_VARIABLE folder)

  set(suffix_of_ptx ptx)
  set(suffix_of_cubin cubin)
  set(suffix_of_resources resources.txt)
  set(suffix_of_resources-json resources.json)
  set(outputs "")
  set(properties "")
  foreach(kind IN LISTS kinds)
    if(NOT DEFINED suffix_of_${kind})
      message(FATAL_ERROR
        "${call}: EMIT takes ptx, cubin, resources and resources-json, not '${kind}'")
    endif()
    cmake_path(APPEND folder "${target}.${suffix_of_${kind}}" OUTPUT_VARIABLE output)
    # Each output waits for the one before, so that a fault is reported once.
    add_custom_command(
      OUTPUT "${output}"
      COMMAND "${CMAKE_COMMAND}" -E make_directory "${folder}"
      COMMAND "${MOSAIC_OPT_EXECUTABLE}" "${source}" ${flags} "--emit=${kind}" -o "${output}"
      DEPENDS "${source}" "${MOSAIC_OPT_EXECUTABLE}" ${outputs}
      COMMENT "Building Mosaic GPU kernel ${target}.${suffix_of_${kind}}"
      VERBATIM)
    list(APPEND outputs "${output}")
    string(MAKE_C_IDENTIFIER "${kind}" name)
    string(TOUPPER "${name}" name)
    list(APPEND properties "MOSAIC_${name}" "${output}")
    set("${target}_${name}" "${output}" PARENT_SCOPE)
  endforeach()

  set(all ALL)
  if(arg_EXCLUDE_FROM_ALL)
    set(all "")
  endif()
  add_custom_target("${target}" ${all} DEPENDS ${outputs})
  set_target_properties("${target}" PROPERTIES ${properties})
endfunction()

cmake_policy(POP)
