//! Keeps the daemon's resident memory to what it is using.

/// Unmaps the pages of the program and its libraries, so that only those return that are used again. Most are
/// needed once, to relocate and to parse flags. They stay in the page cache, where the kernel evicts them first.
pub fn forget_start_up() {
    unsafe extern "C" fn unmap(
        object: *mut libc::dl_phdr_info,
        _: usize,
        _: *mut libc::c_void,
    ) -> libc::c_int {
        let page = rustix::param::page_size();
        // SAFETY: the loader passes a valid description, with that many headers.
        let (base, headers) = unsafe {
            let object = &*object;
            (
                object.dlpi_addr as usize,
                std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()),
            )
        };
        for segment in headers.iter().filter(|it| it.p_type == libc::PT_LOAD && it.p_flags & libc::PF_W == 0)
        {
            let start = base + segment.p_vaddr as usize;
            // Whole pages only, since one at the edge may be shared with a writable segment.
            let (first, end) =
                (start.next_multiple_of(page), (start + segment.p_filesz as usize) / page * page);
            // SAFETY: nothing has written to a read-only segment, so its pages come back from the file unchanged.
            unsafe { libc::madvise(first as *mut _, end.saturating_sub(first), libc::MADV_DONTNEED) };
        }
        0
    }
    // A debugger's breakpoints are such writes.
    let is_traced = |status: String| !status.contains("TracerPid:\t0\n");
    if !std::fs::read_to_string("/proc/self/status").map_or(true, is_traced) {
        // SAFETY: `unmap` has the callback's signature, and ignores the data pointer.
        unsafe { libc::dl_iterate_phdr(Some(unmap), std::ptr::null_mut()) };
    }
}

/// glibc would keep for good what a burst of registrations or events has taken.
pub fn return_what_is_free() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and locks each arena as `free` does.
    unsafe {
        libc::malloc_trim(0)
    };
}
