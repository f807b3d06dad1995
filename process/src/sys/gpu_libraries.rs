//! The few calls into CUDA and HIP that `doctor --jobs` makes.

use std::ffi::CStr;

#[derive(Debug, thiserror::Error)]
pub enum GpuError {
    #[error(transparent)]
    Library(#[from] libloading::Error),
    #[error("{function} failed with error {code}")]
    Call { function: &'static str, code: i32 },
}

/// The CUDA library of NVIDIA's driver.
pub struct Cuda(Library);

impl Cuda {
    pub fn open() -> Result<Cuda, GpuError> {
        let cuda = Cuda(Library::open("libcuda.so.1")?);
        // SAFETY: the signature is that of cuda.h.
        unsafe { cuda.0.call("cuInit", |init: extern "C" fn(u32) -> i32| init(0)) }?;
        Ok(cuda)
    }

    /// The handle and the UUID of each device that this process sees.
    pub fn devices(&self) -> Result<Vec<(i32, [u8; 16])>, GpuError> {
        let mut count = 0;
        // SAFETY: the signature is that of cuda.h, and the pointer is to a live value of its type.
        unsafe { self.0.call("cuDeviceGetCount", |get: extern "C" fn(&mut i32) -> i32| get(&mut count)) }?;
        let describe = |ordinal| {
            let (mut device, mut uuid) = (0, [0; 16]);
            // SAFETY: as above. The second version tells a MIG slice from its card, and old drivers lack it.
            unsafe {
                self.0.call("cuDeviceGet", |get: extern "C" fn(&mut i32, i32) -> i32| {
                    get(&mut device, ordinal)
                })?;
                let mut read = |name| {
                    self.0.call(name, |get: extern "C" fn(&mut [u8; 16], i32) -> i32| get(&mut uuid, device))
                };
                read("cuDeviceGetUuid_v2").or_else(|_| read("cuDeviceGetUuid"))?;
            }
            Ok((device, uuid))
        };
        (0..count).map(describe).collect()
    }

    /// Allocates memory on the device, which stays allocated until this process ends.
    pub fn allocate(&self, device: i32, bytes: usize) -> Result<(), GpuError> {
        let (mut context, mut address) = (0, 0);
        // SAFETY: as above. A context is an opaque pointer, which is only handed back.
        unsafe {
            self.0.call("cuDevicePrimaryCtxRetain", |retain: extern "C" fn(&mut usize, i32) -> i32| {
                retain(&mut context, device)
            })?;
            self.0.call("cuCtxSetCurrent", |set: extern "C" fn(usize) -> i32| set(context))?;
            self.0.call("cuMemAlloc_v2", |allocate: extern "C" fn(&mut u64, usize) -> i32| {
                allocate(&mut address, bytes)
            })
        }
    }
}

/// ROCm's HIP library.
pub struct Hip(Library);

impl Hip {
    /// `None` if ROCm is not installed.
    pub fn open() -> Option<Hip> {
        let names = [
            "libamdhip64.so",
            "libamdhip64.so.7",
            "libamdhip64.so.6",
            "libamdhip64.so.5",
            "/opt/rocm/lib/libamdhip64.so",
        ];
        names.into_iter().find_map(|name| Library::open(name).ok()).map(Hip)
    }

    /// The PCI address of each device that this process sees.
    pub fn devices(&self) -> Result<Vec<String>, GpuError> {
        let mut count = 0;
        // SAFETY: the signature is that of hip_runtime_api.h, and the pointer is to a live value of its type.
        unsafe { self.0.call("hipGetDeviceCount", |get: extern "C" fn(&mut i32) -> i32| get(&mut count)) }?;
        let address = |device| {
            let mut text = [0; 64];
            // SAFETY: as above, and the call is told the buffer's length.
            unsafe {
                self.0.call("hipDeviceGetPCIBusId", |get: extern "C" fn(&mut [u8; 64], i32, i32) -> i32| {
                    get(&mut text, 64, device)
                })
            }?;
            Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().to_lowercase())
        };
        (0..count).map(address).collect()
    }

    /// Allocates memory on the first device, which stays allocated until this process ends.
    pub fn allocate(&self, bytes: usize) -> Result<(), GpuError> {
        // SAFETY: as above.
        unsafe {
            self.0.call("hipMalloc", |allocate: extern "C" fn(&mut usize, usize) -> i32| {
                allocate(&mut 0, bytes)
            })
        }
    }
}

/// A library whose functions return 0, or the code of an error.
struct Library(libloading::Library);

impl Library {
    fn open(name: &str) -> Result<Library, GpuError> {
        // SAFETY: loading runs the library's initialisers, as it does in any program that uses a GPU.
        Ok(Library(unsafe { libloading::Library::new(name) }?))
    }

    /// # Safety
    /// `F` must be the type of the function of that name.
    unsafe fn call<F: Copy>(
        &self,
        name: &'static str,
        invoke: impl FnOnce(F) -> i32,
    ) -> Result<(), GpuError> {
        // SAFETY: the caller vouches for the type.
        let function = unsafe { self.0.get::<F>(name.as_bytes()) }?;
        match invoke(*function) {
            0 => Ok(()),
            code => Err(GpuError::Call { function: name, code }),
        }
    }
}
