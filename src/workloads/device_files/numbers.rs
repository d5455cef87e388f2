//! The major and minor numbers of well-known character devices.

pub const NULL: (u32, u32) = (1, 3);
pub const ZERO: (u32, u32) = (1, 5);
pub const RANDOM: (u32, u32) = (1, 8);
pub const URANDOM: (u32, u32) = (1, 9);
pub const KMSG: (u32, u32) = (1, 11);
pub const TTY: (u32, u32) = (5, 0);
pub const PTMX: (u32, u32) = (5, 2);
pub const VFIO: (u32, u32) = (10, 196);
pub const TUN: (u32, u32) = (10, 200);
pub const UINPUT: (u32, u32) = (10, 223);
pub const FUSE: (u32, u32) = (10, 229);
pub const KVM: (u32, u32) = (10, 232);
pub const VHOST_NET: (u32, u32) = (10, 238);
pub const VHOST_VSOCK: (u32, u32) = (10, 241);
pub const NVIDIA_MODESET: (u32, u32) = (195, 254);
pub const NVIDIA_CTL: (u32, u32) = (195, 255);
