# sgl_prebuilt_add_kernels(<target> PACKAGE <import name>
#                          [KERNELS <folder>...] [RECORDINGS <file>...]
#                          [PACKAGE_DIR <folder>] [WORK_DIR <folder>] [STRICT])
#
# Compiles the kernels, and installs them into the Python package. Other settings come from
# [tool.sgl-prebuilt] in the pyproject.toml at the top of the source tree.

if(NOT DEFINED SGL_PREBUILT_BUILDER)
  if(NOT Python_EXECUTABLE)
    find_package(Python REQUIRED COMPONENTS Interpreter)
  endif()
  set(SGL_PREBUILT_BUILDER "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/../_builder")
endif()

function(sgl_prebuilt_add_kernels target)
  # LAUNCHER_LIMITS is for sgl-prebuilt's own wheel, the only one that has a launcher.
  cmake_parse_arguments(PARSE_ARGV 1 arg
      "STRICT" "PACKAGE;PACKAGE_DIR;WORK_DIR" "KERNELS;RECORDINGS;LAUNCHER_LIMITS")
  if(arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "sgl_prebuilt_add_kernels does not take ${arg_UNPARSED_ARGUMENTS}")
  elseif(NOT arg_PACKAGE)
    message(FATAL_ERROR "sgl_prebuilt_add_kernels needs PACKAGE, the name that imports the package")
  endif()
  get_property(earlier GLOBAL PROPERTY SGL_PREBUILT_TARGET)
  if(earlier)
    message(FATAL_ERROR "A wheel holds one pack. List these kernels in the target ${earlier}.")
  endif()
  set_property(GLOBAL PROPERTY SGL_PREBUILT_TARGET "${target}")

  set(staging "${CMAKE_CURRENT_BINARY_DIR}/${target}.pack")
  file(MAKE_DIRECTORY "${staging}")
  set(options --launcher-limits ${arg_LAUNCHER_LIMITS})
  foreach(keyword IN ITEMS KERNELS RECORDINGS)
    if(arg_${keyword})
      string(TOLOWER "--${keyword}" option)
      list(APPEND options "${option}" ${arg_${keyword}})
    endif()
  endforeach()
  if(arg_STRICT)
    list(APPEND options --strict)
  endif()
  if(arg_WORK_DIR)
    list(APPEND options "--work=${arg_WORK_DIR}")
  endif()

  if(arg_PACKAGE_DIR)
    get_filename_component(source "${arg_PACKAGE_DIR}" ABSOLUTE)
    if(NOT IS_DIRECTORY "${source}")
      message(FATAL_ERROR "PACKAGE_DIR ${source} is not a folder")
    endif()
    list(APPEND options "--package-folder=${source}")
  endif()

  # A build of chosen targets may have skipped this one, so each install uses up one build of it.
  # ALL_COMPONENTS keeps an install of chosen components from leaving the kernels out.
  set(answer "${staging}/answer.json")
  install(CODE "
    if(NOT EXISTS [==[${answer}]==])
      execute_process(COMMAND [==[${CMAKE_COMMAND}]==] --build [==[${CMAKE_BINARY_DIR}]==]
                      --target [==[${target}]==] COMMAND_ERROR_IS_FATAL ANY)
    endif()
    file(REMOVE [==[${answer}]==])" ALL_COMPONENTS)

  if(SKBUILD_STATE STREQUAL "editable")
    # The package is imported from its sources, and looks for the pack beside them.
    list(APPEND options --editable)
  else()
    list(APPEND options "--output=${staging}")
    # scikit-build-core's prefix may have wheel.install-dir at its end.
    set(root [["${CMAKE_INSTALL_PREFIX}"]])
    if(SKBUILD_PLATLIB_DIR)
      set(root "[==[${SKBUILD_PLATLIB_DIR}]==]")
    endif()
    string(REPLACE "." "/" package_path "${arg_PACKAGE}")
    install(CODE "
      string(JOIN / pack_destination ${root} [==[${package_path}]==])
      file(INSTALL [==[${staging}/_pack]==] DESTINATION \"\${pack_destination}\" MESSAGE_NEVER)"
      ALL_COMPONENTS)
  endif()

  # It always runs: the builder tracks its own inputs by content, and compiles in parallel.
  add_custom_target("${target}" ALL USES_TERMINAL VERBATIM
      WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
      COMMAND ${SGL_PREBUILT_BUILDER} pack "--project=${CMAKE_SOURCE_DIR}" "--package=${arg_PACKAGE}"
              "--name=${SKBUILD_PROJECT_NAME}" "--version=${SKBUILD_PROJECT_VERSION_FULL}"
              "--answer=${answer}" ${options})
endfunction()
