//! Writes the file that a container with a view has under the name of one of the driver's libraries.
//!
//! It has no code. It needs the share's library and then the driver's, so the loader takes each function from the first
//! of those that has it. A linker does not look so far, and would find nothing to link a program with. So the file lists
//! all of the driver's functions in its symbol table, which linkers read, and none in its hash table, which loaders read.

use std::fs::File;
use std::path::Path;

use anyhow::Context;
use elf::ElfStream;
use elf::endian::AnyEndian;
use object::Endianness;
use object::elf::*;
use object::write::elf::{FileHeader, ProgramHeader, SectionHeader, Sym, Writer};

/// The largest page of the processors that NVIDIA's driver runs on.
pub const PAGE: u64 = 64 << 10;
pub const SYMBOL_SIZE: u64 = 24;

/// The library's processor, and the names of the functions that it exports.
pub fn exports(library: &Path) -> anyhow::Result<(u16, Vec<String>)> {
    let mut file = ElfStream::<AnyEndian, _>::open_stream(File::open(library)?)?;
    let machine = file.ehdr.e_machine;
    let (symbols, strings) = file.dynamic_symbol_table()?.context("it has no symbols")?;
    let functions = symbols.iter().filter(|symbol| !symbol.is_undefined() && symbol.st_symtype() == STT_FUNC);
    let names = functions.map(|symbol| Ok(strings.get(symbol.st_name as usize)?.to_owned()));
    Ok((machine, names.collect::<anyhow::Result<_>>()?))
}

/// The file that stands for `library`, and has the loader load the files `needed` in this order.
pub fn write(library: &Path, soname: &str, needed: &[&str]) -> anyhow::Result<Vec<u8>> {
    let (machine, functions) = exports(library).with_context(|| format!("reading {}", library.display()))?;
    let mut bytes = Vec::new();
    let mut writer = Writer::new(Endianness::Little, true, &mut bytes);

    let mut names = Vec::from_iter(needed.iter().map(|path| (DT_NEEDED, writer.add_dynamic_string(path.as_bytes()))));
    names.push((DT_SONAME, writer.add_dynamic_string(soname.as_bytes())));
    let symbols = Vec::from_iter(functions.iter().map(|name| writer.add_dynamic_string(name.as_bytes())));
    writer.reserve_null_dynamic_symbol_index();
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

    // The whole file is loaded at address 0, so an offset is also an address.
    writer.reserve_file_header();
    writer.reserve_program_headers(3);
    let symbol_count = writer.dynamic_symbol_count();
    let text = writer.reserve(1, 1) as u64;
    let hash = writer.reserve_hash(1, symbol_count) as u64;
    let dynsym = writer.reserve_dynsym() as u64;
    let dynstr = writer.reserve_dynstr() as u64;
    let numbers = [
        (DT_HASH, hash),
        (DT_SYMTAB, dynsym),
        (DT_SYMENT, SYMBOL_SIZE),
        (DT_STRTAB, dynstr),
        (DT_STRSZ, writer.dynstr_len() as u64),
        (DT_NULL, 0),
    ];
    let dynamic = writer.reserve_dynamic(names.len() + numbers.len()) as u64;
    let end = writer.reserved_len() as u64;
    writer.reserve_shstrtab();
    writer.reserve_section_headers();

    let header = FileHeader { os_abi: 0, abi_version: 0, e_type: ET_DYN, e_machine: machine, e_entry: 0, e_flags: 0 };
    writer.write_file_header(&header)?;
    writer.write_align_program_headers();
    for (p_type, start, size, p_align) in
        [(PT_LOAD, 0, end, PAGE), (PT_DYNAMIC, dynamic, end - dynamic, 8), (PT_GNU_STACK, 0, 0, 16)]
    {
        writer.write_program_header(&ProgramHeader {
            p_type,
            p_flags: PF_R | PF_W,
            p_offset: start,
            p_vaddr: start,
            p_paddr: start,
            p_filesz: size,
            p_memsz: size,
            p_align,
        });
    }
    writer.write(&[0]);
    writer.write_hash(1, symbol_count, |_| None);
    writer.write_null_dynamic_symbol();
    for name in symbols {
        writer.write_dynamic_symbol(&Sym {
            name: Some(name),
            section: Some(text_index),
            st_info: STB_GLOBAL << 4 | STT_FUNC,
            st_other: STV_DEFAULT,
            st_shndx: 0,
            st_value: text,
            st_size: 1,
        });
    }
    writer.write_dynstr();
    writer.write_align_dynamic();
    for (tag, name) in names {
        writer.write_dynamic_string(tag, name)?;
    }
    for (tag, number) in numbers {
        writer.write_dynamic(tag, number)?;
    }
    writer.write_shstrtab();

    writer.write_null_section_header();
    writer.write_section_header(&SectionHeader {
        name: Some(text_name),
        sh_type: SHT_PROGBITS,
        sh_flags: (SHF_ALLOC | SHF_EXECINSTR).into(),
        sh_addr: text,
        sh_offset: text,
        sh_size: 1,
        sh_link: 0,
        sh_info: 0,
        sh_addralign: 1,
        sh_entsize: 0,
    });
    writer.write_hash_section_header(hash);
    writer.write_dynsym_section_header(dynsym, 1);
    writer.write_dynstr_section_header(dynstr);
    writer.write_dynamic_section_header(dynamic);
    writer.write_shstrtab_section_header();
    Ok(bytes)
}
