from benchmarks.rows import main

if __name__ == "__main__":
    main()
