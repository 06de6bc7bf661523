"""What lies outside the portable language: the vendor's math library and special instructions."""

from headrace.language.extra import cuda, hip, libdevice
