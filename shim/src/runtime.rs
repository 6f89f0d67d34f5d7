//! What the standard library would provide.

use core::alloc::{GlobalAlloc, Layout};
use core::panic::PanicInfo;
use core::ptr::null_mut;

struct Malloc;

// SAFETY: `posix_memalign` gives memory of the layout's size and alignment, which `free` takes back.
unsafe impl GlobalAlloc for Malloc {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let mut memory = null_mut();
        // SAFETY: the alignment is a power of two, and no smaller than a pointer.
        match unsafe { libc::posix_memalign(&mut memory, layout.align().max(size_of::<usize>()), layout.size()) } {
            0 => memory.cast(),
            _ => null_mut(),
        }
    }

    unsafe fn dealloc(&self, memory: *mut u8, _: Layout) {
        // SAFETY: the caller got the memory from `alloc`.
        unsafe { libc::free(memory.cast()) }
    }
}

#[global_allocator]
static ALLOCATOR: Malloc = Malloc;

#[panic_handler]
fn panic(info: &PanicInfo) -> ! {
    crate::system::warn(format_args!("{info}"));
    // SAFETY: it has no precondition.
    unsafe { libc::abort() }
}
