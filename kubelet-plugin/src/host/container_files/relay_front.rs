//! Writes the `libcuda.so.1` of a container that has a gate: each function of the driver's API is a stub that leads to
//! the relay in Tessera's library. `shim/src/dispatch/relay.rs` describes the stubs.
//!
//! The driver's few other functions are left to the loader, which finds them in the driver's own library.

use std::path::Path;

use anyhow::{Context, ensure};
use object::Endianness;
use object::elf::*;
use object::write::elf::{FileHeader, ProgramHeader, Rel, SectionHeader, Sym, Writer};

use super::front::{PAGE, SYMBOL_SIZE, exports};

const RELAY: &str = "tessera_relay";
const STUB_SIZE: usize = 16;
const ENTRY_SIZE: usize = 16;
const RELOCATION_SIZE: u64 = 24;
const BUCKETS: u32 = 509;
/// The null symbol and the relay come before the functions.
const FIRST_FUNCTION: u32 = 2;

fn is_of_api(name: &str) -> bool {
    name.strip_prefix("cu").is_some_and(|rest| rest.starts_with(|letter: char| letter.is_ascii_uppercase()))
}

fn distance(from: usize, to: usize) -> [u8; 4] {
    (to.wrapping_sub(from) as u32).to_le_bytes()
}

/// Room for the relay's address, an entry for each function, and their names.
fn data(functions: &[String]) -> Vec<u8> {
    let mut data = vec![0; ENTRY_SIZE * (1 + functions.len())];
    for (position, name) in functions.iter().enumerate() {
        let entry = ENTRY_SIZE * (1 + position);
        let to_name = distance(entry, data.len());
        data[entry + 12..entry + 16].copy_from_slice(&to_name);
        data.extend(name.bytes().chain([0]));
    }
    data
}

/// `lea r11, [entry]` and `jmp [relay]` for each function, where the stubs and the data start at these addresses.
fn stubs(count: usize, text: usize, data: usize) -> Vec<u8> {
    let mut code = Vec::new();
    for position in 0..count {
        let stub = text + code.len();
        code.extend([0x4c, 0x8d, 0x1d]);
        code.extend(distance(stub + 7, data + ENTRY_SIZE * (1 + position)));
        code.extend([0xff, 0x25]);
        code.extend(distance(stub + 13, data));
        code.extend([0xcc; 3]);
    }
    code
}

/// The file that stands for `library`, and has the loader load the files `needed` in this order.
pub fn write(library: &Path, soname: &str, needed: &[&str]) -> anyhow::Result<Vec<u8>> {
    let (machine, mut functions) = exports(library).with_context(|| format!("reading {}", library.display()))?;
    ensure!(machine == EM_X86_64, "the driver suspends processes only on x86-64");
    functions.retain(|name| is_of_api(name));
    let content = data(&functions);
    let mut bytes = Vec::new();
    let mut writer = Writer::new(Endianness::Little, true, &mut bytes);

    let mut names = Vec::from_iter(needed.iter().map(|path| (DT_NEEDED, writer.add_dynamic_string(path.as_bytes()))));
    names.push((DT_SONAME, writer.add_dynamic_string(soname.as_bytes())));
    let relay_name = writer.add_dynamic_string(RELAY.as_bytes());
    let symbols = Vec::from_iter(functions.iter().map(|name| writer.add_dynamic_string(name.as_bytes())));
    writer.reserve_null_dynamic_symbol_index();
    let relay = writer.reserve_dynamic_symbol_index();
    for _ in &symbols {
        writer.reserve_dynamic_symbol_index();
    }
    let text_name = writer.add_section_name(b".text");
    let text_index = writer.reserve_section_index();
    writer.reserve_hash_section_index();
    writer.reserve_dynsym_section_index();
    writer.reserve_dynstr_section_index();
    writer.reserve_dynamic_section_index();
    writer.reserve_shstrtab_section_index();

    // An offset is also an address. All that comes before the stubs is writable, and only they can be run.
    writer.reserve_file_header();
    writer.reserve_program_headers(4);
    let symbol_count = writer.dynamic_symbol_count();
    let data = writer.reserve(content.len(), ENTRY_SIZE);
    let hash_table = writer.reserve_hash(BUCKETS, symbol_count) as u64;
    let dynsym = writer.reserve_dynsym() as u64;
    let dynstr = writer.reserve_dynstr() as u64;
    let relocations = writer.reserve_relocations(1, true) as u64;
    let numbers = [
        (DT_HASH, hash_table),
        (DT_SYMTAB, dynsym),
        (DT_SYMENT, SYMBOL_SIZE),
        (DT_STRTAB, dynstr),
        (DT_STRSZ, writer.dynstr_len() as u64),
        (DT_RELA, relocations),
        (DT_RELASZ, RELOCATION_SIZE),
        (DT_RELAENT, RELOCATION_SIZE),
        (DT_NULL, 0),
    ];
    let dynamic = writer.reserve_dynamic(names.len() + numbers.len()) as u64;
    let end_of_data = writer.reserved_len() as u64;
    let text_size = functions.len() * STUB_SIZE;
    let text = writer.reserve(text_size, PAGE as usize);
    writer.reserve_shstrtab();
    writer.reserve_section_headers();

    let header = FileHeader { os_abi: 0, abi_version: 0, e_type: ET_DYN, e_machine: machine, e_entry: 0, e_flags: 0 };
    writer.write_file_header(&header)?;
    writer.write_align_program_headers();
    for (p_type, p_flags, start, size, p_align) in [
        (PT_LOAD, PF_R | PF_W, 0, end_of_data, PAGE),
        (PT_LOAD, PF_R | PF_X, text as u64, text_size as u64, PAGE),
        (PT_DYNAMIC, PF_R | PF_W, dynamic, end_of_data - dynamic, 8),
        (PT_GNU_STACK, PF_R | PF_W, 0, 0, 16),
    ] {
        writer.write_program_header(&ProgramHeader {
            p_type,
            p_flags,
            p_offset: start,
            p_vaddr: start,
            p_paddr: start,
            p_filesz: size,
            p_memsz: size,
            p_align,
        });
    }
    writer.pad_until(data);
    writer.write(&content);
    writer.write_hash(BUCKETS, symbol_count, |index| {
        Some(hash(functions[index.checked_sub(FIRST_FUNCTION)? as usize].as_bytes()))
    });
    writer.write_null_dynamic_symbol();
    let function = |name, section, st_value| Sym {
        name: Some(name),
        section,
        st_info: STB_GLOBAL << 4 | STT_FUNC,
        st_other: STV_DEFAULT,
        st_shndx: 0,
        st_value,
        st_size: 0,
    };
    writer.write_dynamic_symbol(&function(relay_name, None, 0));
    for (position, name) in symbols.into_iter().enumerate() {
        writer.write_dynamic_symbol(&function(name, Some(text_index), (text + position * STUB_SIZE) as u64));
    }
    writer.write_dynstr();
    writer.write_align_relocation();
    writer
        .write_relocation(true, &Rel { r_offset: data as u64, r_sym: relay.0, r_type: R_X86_64_GLOB_DAT, r_addend: 0 });
    writer.write_align_dynamic();
    for (tag, name) in names {
        writer.write_dynamic_string(tag, name)?;
    }
    for (tag, number) in numbers {
        writer.write_dynamic(tag, number)?;
    }
    writer.pad_until(text);
    writer.write(&stubs(functions.len(), text, data));
    writer.write_shstrtab();

    writer.write_null_section_header();
    writer.write_section_header(&SectionHeader {
        name: Some(text_name),
        sh_type: SHT_PROGBITS,
        sh_flags: (SHF_ALLOC | SHF_EXECINSTR).into(),
        sh_addr: text as u64,
        sh_offset: text as u64,
        sh_size: text_size as u64,
        sh_link: 0,
        sh_info: 0,
        sh_addralign: STUB_SIZE as u64,
        sh_entsize: 0,
    });
    writer.write_hash_section_header(hash_table);
    writer.write_dynsym_section_header(dynsym, 1);
    writer.write_dynstr_section_header(dynstr);
    writer.write_dynamic_section_header(dynamic);
    writer.write_shstrtab_section_header();
    Ok(bytes)
}
