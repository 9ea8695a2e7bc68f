# The built-in targets. A devices.yaml in the working directory, or --devices FILE, adds targets and
# overrides individual settings of these. docs/devices.md lists every setting.
# `published` also sets `core` and `clock_ghz`, which are those of the device's fastest core.

host:
  description: This computer
  transport: local

pixel1:
  description: Google Pixel or Pixel XL (Snapdragon 821)
  transport: adb
  models: [sailfish, marlin]
  published: pixel1

pixel2:
  description: Google Pixel 2 or 2 XL (Snapdragon 835)
  transport: adb
  models: [walleye, taimen]
  published: pixel2

pixel3:
  description: Google Pixel 3 or 3 XL (Snapdragon 845)
  transport: adb
  models: [blueline, crosshatch]
  published: pixel3

pixel6:
  description: Google Pixel 6 or 6 Pro (Tensor)
  transport: adb
  models: [oriole, raven]
  published: pixel6

pixel7:
  description: Google Pixel 7 or 7 Pro (Tensor G2)
  transport: adb
  models: [panther, cheetah]
  core: cortex-x1
  clock_ghz: 2.85

pixel8:
  description: Google Pixel 8 or 8 Pro (Tensor G3)
  transport: adb
  models: [shiba, husky]
  core: cortex-x3
  clock_ghz: 2.91

pixel9:
  description: Google Pixel 9, 9 Pro or 9 Pro XL (Tensor G4)
  transport: adb
  models: [tokay, caiman, komodo]
  published: pixel9

galaxy-s23:
  description: Samsung Galaxy S23, S23+ or S23 Ultra (Snapdragon 8 Gen 2)
  transport: adb
  models: [dm1q, dm2q, dm3q]
  published: galaxy-s23

galaxy-s24:
  description: Samsung Galaxy S24, S24+ or S24 Ultra (Snapdragon 8 Gen 3 or Exynos 2400)
  transport: adb
  models: [e1q, e2q, e3q, e1s, e2s]
  core: cortex-x4
  clock_ghz: 3.3

galaxy-s25:
  description: Samsung Galaxy S25, S25+ or S25 Ultra (Snapdragon 8 Elite)
  transport: adb
  models: [pa1q, pa2q, pa3q]
  published: galaxy-s25

galaxy-a54:
  description: Samsung Galaxy A54 (Exynos 1380)
  transport: adb
  models: [a54x]
  core: cortex-a78
  clock_ghz: 2.4

galaxy-a03s:
  description: Samsung Galaxy A03s (Helio P35)
  transport: adb
  models: [a03s, a03su]
  published: galaxy-a03s

android:
  description: Whichever Android phone is attached
  transport: adb

android-low:
  description: A low-end Android phone
  core: cortex-a53
  clock_ghz: 2.0

android-mid:
  description: A mid-range Android phone
  core: cortex-a76
  clock_ghz: 2.2

android-high:
  description: A flagship Android phone
  core: cortex-x3
  clock_ghz: 3.2

rpi4:
  description: Raspberry Pi 4 with a 64-bit system
  transport: ssh
  models: [Raspberry Pi 4, Raspberry Pi 400, Raspberry Pi Compute Module 4]
  threads: 4
  published: rpi4_arm64

rpi5:
  description: Raspberry Pi 5 with a 64-bit system
  transport: ssh
  models: [Raspberry Pi 5, Raspberry Pi 500, Raspberry Pi Compute Module 5]
  threads: 4
  core: cortex-a76
  clock_ghz: 2.4

ethos-u55:
  description: Arm Ethos-U55 with 128 MACs a cycle
  npu: ethos-u55-128

ethos-u65:
  description: Arm Ethos-U65 with 256 MACs a cycle
  npu: ethos-u65-256

ethos-u85:
  description: Arm Ethos-U85 with 256 MACs a cycle
  npu: ethos-u85-256
