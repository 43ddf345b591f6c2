# What a system prefix and the .deb hold beyond a wheel.
install(FILES ${CMAKE_CURRENT_LIST_DIR}/opkiln.service DESTINATION lib/systemd/user)
install(FILES LICENSE NOTICE DESTINATION share/doc/opkiln)

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The opkiln developers")
set(CPACK_PACKAGE_DESCRIPTION "Ops for CPUs and CUDA GPUs, built for whatever machine asks.")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "kernel build and JIT service")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS python3-botocore)
set(CPACK_DEBIAN_PACKAGE_SUGGESTS g++)
include(CPack)
